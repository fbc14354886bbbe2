"""Which releases of SGLang the plug-in supports, and what it relies on in them."""

from _mylib_engines.hooks import Support

SUPPORT = Support(
    engine="SGLang",
    oldest=(0, 5, 22),
    newest=(1, 0, 1),
    hooks={
        "srt.arg_groups.fields.device": ["Device.watchdog_timeout"],
        "srt.arg_groups.fields.exec_": [
            "ExecComm.flashinfer_allreduce_fusion_backend",
            "ExecDeterministic.enable_deterministic_inference",
            "ExecMoe.elastic_ep_backend",
        ],
        "srt.arg_groups.fields.parallel": [
            "Parallel.dist_timeout",
            "Parallel.dwdp_size",
            "Parallel.pp_size",
        ],
        "srt.arg_groups.model_override_base": ["model_config_of(server_args)"],
        "srt.distributed.parallel_state": [
            "GroupCoordinator._all_reduce_out_place(input_, outplace_all_reduce_method)",
            "GroupCoordinator.all_reduce(input_)",
            "GroupCoordinator.destroy()",
            "initialize_model_parallel()",
        ],
        "srt.layers.layer_boundary.contracts": ["FfnInputFusion.completes", "FfnInputFusion.run"],
        "srt.layers.layer_boundary.fusions.allreduce": [
            "attn_input_fusions(plan)",
            "ffn_input_fusions(plan)",
        ],
        "srt.layers.layer_boundary.layout": ["SumGroup.ATTN_TP"],
        "srt.layers.layer_boundary.output": ["UnreducedOutput.group", "UnreducedOutput.partial"],
        "srt.layers.layernorm": [
            "GemmaRMSNorm",
            "RMSNorm.__init__(hidden_size, eps, var_hidden_size, cast_x_before_out_mul)",
            "RMSNorm.fp32_residual",
            "RMSNorm.has_weight",
            "RMSNorm.override_orig_dtype",
            "RMSNorm.variance_size_override",
        ],
        "srt.managers.scheduler": ["Scheduler.process_batch_result(batch, result)"],
        "srt.managers.utils": ["EmbeddingBatchResult.copy_done", "GenerationBatchResult.copy_done"],
        "srt.model_executor.model_runner": ["ModelRunner.forward()", "ModelRunner.is_draft_worker"],
        "srt.plugins.hook_registry": [
            "HookRegistry._patched",
            "HookRegistry.register(target, hook, hook_type)",
            "HookType.AROUND",
        ],
        "srt.runtime_context": [
            "get_device()",
            "get_disagg()",
            "get_exec()",
            "get_parallel()",
            "get_server_args()",
        ],
    },
)
