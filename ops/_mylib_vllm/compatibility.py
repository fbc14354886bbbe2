"""Which releases of vLLM the plug-in supports, and what it relies on in them."""

from _mylib_engines.hooks import Support

_HOOKS = {
    "compilation.passes.inductor_pass": [
        "InductorPass.uuid()",
        "PassContext.compile_range",
        "get_pass_context()",
    ],
    "compilation.passes.pass_manager": ["PostGradPassManager.configure(config)"],
    "config.compilation": [
        "CompilationConfig.compile_ranges_endpoints",
        "CompilationConfig.static_forward_context",
        "CompilationMode.VLLM_COMPILE",
        "PassConfig.fuse_allreduce_rms",
    ],
    "config.offload": [
        "PrefetchOffloadConfig.offload_group_size",
        "UVAOffloadConfig.cpu_offload_gb",
    ],
    "config.parallel": [
        "ParallelConfig.all2all_backend",
        "ParallelConfig.distributed_timeout_seconds",
        "ParallelConfig.enable_elastic_ep",
        "ParallelConfig.is_moe_model",
        "ParallelConfig.use_sequence_parallel_moe()",
        "ParallelConfig.use_ubatching()",
        "ParallelConfig.worker_cls",
    ],
    "config.vllm": ["VllmConfig.additional_config", "get_current_vllm_config_or_none()"],
    "distributed.device_communicators.base_device_communicator": [
        "DeviceCommunicatorBase.all_gather(input_, dim)",
        "DeviceCommunicatorBase.all_gatherv(input_, dim, sizes)",
        "DeviceCommunicatorBase.all_reduce(input_)",
        "DeviceCommunicatorBase.destroy()",
        "DeviceCommunicatorBase.reduce_scatter(input_, dim)",
        "DeviceCommunicatorBase.reduce_scatterv(input_, dim, sizes)",
    ],
    "distributed.device_communicators.cuda_communicator": ["CudaCommunicator.ca_comm"],
    "distributed.parallel_state": ["all_reduce(tensor, group_name)", "get_tp_group()"],
    "envs": [
        "VLLM_BATCH_INVARIANT",
        "VLLM_COMPUTE_NANS_IN_LOGITS",
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS",
    ],
    "ir.ops.layernorm": [
        "fused_add_rms_norm(x, x_residual, weight, epsilon, variance_size)",
        "rms_norm(x, weight, epsilon, variance_size)",
    ],
    "model_executor.layers.fused_moe.config": [
        "FusedMoEConfig.dp_size()",
        "FusedMoEConfig.experts_per_token",
        "FusedMoEConfig.is_sequence_parallel()",
        "FusedMoEConfig.pcp_size()",
    ],
    "model_executor.layers.fused_moe.experts.triton_moe": ["TritonExperts.moe_sum(input, output)"],
    "model_executor.layers.fused_moe.modular_kernel": [
        "FusedMoEPrepareAndFinalizeModular.finalize(output, fused_expert_output)"
    ],
    "model_executor.layers.fused_moe.runner.moe_runner": [
        "_moe_forward(hidden_states, router_logits, shared_experts_input, input_ids, layer_name)",
        "_moe_forward_shared(hidden_states, router_logits, shared_experts_input, input_ids)",
    ],
    "model_executor.layers.linear": [
        "ColumnParallelLinear",
        "RowParallelLinear",
        "UnquantizedLinearMethod.apply(layer, x, bias)",
    ],
    "platforms.__init__": ["builtin_platform_plugins"],
    "platforms.interface": [
        "Platform._global_graph_pool",
        "Platform.apply_config_platform_defaults(vllm_config)",
        "Platform.check_and_update_config(vllm_config)",
        "Platform.get_device_communicator_cls()",
        "Platform.get_pass_manager_cls()",
        "Platform.use_custom_op_collectives()",
    ],
    "v1.core.sched.output": ["SchedulerOutput.total_num_scheduled_tokens"],
    "v1.outputs": ["AsyncModelRunnerOutput.get_output()", "ModelRunnerOutput.num_nans_in_logits"],
    "v1.worker.gpu_worker": [
        "Worker.execute_model(scheduler_output)",
        "Worker.get_model()",
        "Worker.load_model()",
        "Worker.sample_tokens(grammar_output)",
        "Worker.sleep(level)",
        "Worker.wake_up(tags)",
    ],
}

SUPPORT = Support("vLLM", oldest=(0, 26), newest=(0, 36), hooks=_HOOKS)
