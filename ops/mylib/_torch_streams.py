"""The private functions behind `torch.cuda`'s streams. The public ones take ten times as long."""

import torch

current_stream = torch._C._accelerator_getStream
set_stream = torch._C._accelerator_setStream
current_device = torch._C._accelerator_getDeviceIndex
is_capturing = torch.cuda.is_current_stream_capturing
