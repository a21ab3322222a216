#include "config/foreign_keys.h"

#include "absl/strings/str_split.h"

namespace lockstep {
namespace {

// Ours, and then theirs.
constexpr std::pair<const char*, const char*> kEquivalents[] = {
    {"model.hub", "base_model model_name_or_path"},
    {"model.lora", "finetuning_type use_peft"},
    {"model.adapter", "lora_model_dir adapter_name_or_path"},
    {"model.lora.rank", "lora_r lora_rank r"},
    {"model.lora.alpha", "lora_alpha"},
    {"model.lora.targets",
     "lora_target_modules lora_target lora_target_linear target_modules"},
    {"model.lora.rslora", "use_rslora peft_use_rslora"},
    {"model.quantize", "load_in_4bit quantization_bit"},
    {"model.freeze", "unfrozen_parameters freeze_trainable_layers"},
    {"model.add_tokens", "tokens add_special_tokens"},
    {"data.train", "datasets dataset dataset_name pretraining_dataset"},
    {"data.validation", "test_datasets eval_dataset"},
    {"data.validation_fraction", "val_set_size val_size"},
    {"data.sequence_length",
     "sequence_len cutoff_len max_length max_seq_length"},
    {"data.packing", "sample_packing neat_packing"},
    {"data.chat_template", "template chat_template_jinja"},
    {"data.train[0].max_records", "max_samples"},
    {"data.train[0].fields", "dataset_text_field field_messages"},
    {"training.steps", "max_steps"},
    {"training.epochs", "num_epochs num_train_epochs"},
    {"training.global_batch_size", "gradient_accumulation_steps batch_size"},
    {"training.micro_batch_size", "per_device_train_batch_size"},
    {"training.precision", "bf16 fp16 fp8"},
    {"training.objective", "rl stage"},
    {"training.dpo.beta", "pref_beta rl_beta dpo_beta"},
    {"optimizer.adamw.learning_rate", "lr"},
    {"optimizer.adamw.beta1", "adam_beta1"},
    {"optimizer.adamw.beta2", "adam_beta2"},
    {"optimizer.adamw.epsilon", "adam_epsilon eps"},
    {"optimizer.state", "optim pure_bf16"},
    {"schedule.kind", "lr_scheduler lr_scheduler_type"},
    {"schedule.warmup_fraction", "warmup_ratio"},
    {"schedule.final_fraction", "cosine_min_lr_ratio"},
    {"resources.workers", "num_processes nproc_per_node"},
    {"tuning.sharding", "deepspeed fsdp fsdp_config"},
    {"tuning.recompute", "gradient_checkpointing"},
    {"tuning.attention", "flash_attention flash_attn attn_implementation"},
    {"checkpoint.every_steps", "save_steps"},
    {"checkpoint.every_epochs", "saves_per_epoch"},
    {"checkpoint.keep_best", "load_best_model_at_end"},
    {"checkpoint.keep", "save_total_limit"},
    {"evaluation.every_steps", "eval_steps"},
    {"evaluation.every_epochs", "evals_per_epoch"},
    {"evaluation.at_start", "eval_on_start"},
    {"evaluation.patience", "early_stopping_patience early_stopping_steps"},
};

}  // namespace

const std::map<std::string, std::string>& ForeignKeys() {
  static const std::map<std::string, std::string> kKeys = [] {
    std::map<std::string, std::string> keys;
    for (const auto& [ours, theirs] : kEquivalents) {
      for (const auto key : absl::StrSplit(theirs, ' '))
        keys[std::string(key)] = ours;
    }
    return keys;
  }();
  return kKeys;
}

}  // namespace lockstep
