# What queues a step's ops. It links no communication, since `lockstep` dry-runs it.
lockstep_library(layers
  SOURCES activation_offloader.cc
          context/attend.cc context/head_exchange.cc context/split_delta.cc
          layers/delta_core.cc
          dry_run.cc layer_context.cc layers/attention.cc layers/balance_loss.cc
          layers/embedding.cc layers/experts.cc layers/mlp.cc layers/norm.cc
          layers/gated_delta.cc layers/shared_expert.cc
          layers/keys_and_values.cc layers/mlp_and_experts.cc layers/per_layer_inputs.cc
          layers/residual.cc layers/rope_table.cc linear/fp8_operands.cc linear/fusion.cc
          linear/linear.cc linear/weight_assembler.cc objective/classifier.cc
          objective/distillation.cc
          objective/next_token.cc objective/objective.cc objective/policy.cc
          objective/preference.cc op_cost.cc
          stores/bucket_shard.cc transformer.cc update/adamw_rule.cc
  DEPS lockstep_kernels lockstep_plan)

# The step, with no files, data or RPCs: what the thread sanitizer watches.
lockstep_library(engine
  SOURCES batch_feeder.cc context/batch_splitter.cc
          dropout_keys.cc model_instance.cc parameter_source.cc rank_streams.cc
          router_stats.cc step_graphs.cc step_times.cc stores/block_fetcher.cc
          stores/fp8_scalings.cc stores/gradient_store.cc stores/upload.cc
          stores/weight_store.cc teacher.cc trainer.cc update/schedule.cc
  DEPS lockstep_batches lockstep_comm lockstep_layers lockstep_fit)
set_target_properties(lockstep_layers lockstep_engine PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
