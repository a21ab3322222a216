# The step, with no files, data or RPCs: what the thread sanitizer watches.
lockstep_library(engine
  SOURCES arena.cc dry_run.cc model/activations.cc model/parameter_source.cc
          model/rope_table.cc model/transformer.cc optimizer/optimizer.cc
          optimizer/parameter_shards.cc optimizer/schedule.cc speed_probe.cc
          step_times.cc trainer.cc
  DEPS lockstep_batches lockstep_comm lockstep_config)

lockstep_library(safetensors SOURCES checkpoint/safetensors.cc DEPS lockstep_base)

lockstep_library(storage
  SOURCES checkpoint/append_log.cc checkpoint/checkpoint.cc checkpoint/checkpoint_saver.cc
          checkpoint/export_files.cc checkpoint/hf_export.cc checkpoint/hf_tensors.cc
          checkpoint/hf_weights.cc
          checkpoint/job_identity.cc checkpoint/metrics_file.cc
          checkpoint/output_folder.cc checkpoint/replica_check.cc
          checkpoint/tensorboard_events.cc kernel_choices.cc loaded_model.cc
  DEPS lockstep_data lockstep_engine lockstep_safetensors)

# A worker, but for its back end.
lockstep_library(worker
  SOURCES attempt.cc bucket_choice.cc coordinator_link.cc gang_output.cc inference.cc
          job_inputs.cc main.cc outcome.cc run_notices.cc step_tracer.cc training_loop.cc
          validation.cc
  DEPS lockstep_storage)

include(executables.cmake)
