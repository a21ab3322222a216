#include "config/foreign_keys.h"

#include <span>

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
     "lora_target_modules lora_target lora_target_linear target_modules "
     "lora_target_parameters target_parameters"},
    {"model.lora.dropout", "lora_dropout"},
    {"model.lora.modules_to_save", "lora_modules_to_save additional_target"},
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
    {"data.chat_template", "template chat_template_jinja chat_template_path"},
    {"data.train[0].max_records", "max_samples"},
    {"data.train[0].fields", "dataset_text_field field_messages columns"},
    {"training.steps", "max_steps"},
    {"training.epochs", "num_epochs num_train_epochs"},
    {"training.global_batch_size", "gradient_accumulation_steps batch_size"},
    {"training.micro_batch_size", "per_device_train_batch_size"},
    {"training.precision", "bf16 fp16 fp8"},
    {"training.router_balance", "router_aux_loss_coef moe_aux_loss_coef"},
    {"training.objective", "rl stage pref_loss"},
    {"training.dpo.beta", "pref_beta rl_beta dpo_beta"},
    {"training.dpo.sft_weight", "pref_ftx"},
    {"training.orpo.beta", "orpo_alpha"},
    {"training.simpo.gamma", "simpo_gamma"},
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
    {"tuning.offload", "activation_offloading"},
    {"tuning.context_parallel", "context_parallel_size"},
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

// What is so here, and then their keys.
constexpr std::pair<const char*, const char*> kLacking[] = {
    {"There is no noise, and only adapters have dropout",
     "neftune_noise_alpha"},
    {"The frozen weights are in BF16 or NF4", "load_in_8bit"},
    {"Only LoRA and rsLoRA", "use_dora peft_use_dora"},
    {"AdamW is the only optimizer. Compact state and sharding save the memory",
     "use_galore use_badam use_muon"},
    {"The losses on pairs are DPO's sigmoid, ORPO and SimPO",
     "loss_type cpo_alpha"},
    {"Prompts are not trained. To train them, give the text as documents",
     "train_on_inputs train_on_prompt"},
    {"The tokenizer's own are used, and no padding token is needed",
     "special_tokens pad_token pad_to_sequence_len"},
    {"The model's own config.json and tokenizer decide",
     "model_type tokenizer_type"},
    {"Nothing that is downloaded is run", "trust_remote_code"},
    {"The same command resumes, and never overwrites another job",
     "resume_from_checkpoint auto_resume_from_checkpoints "
     "overwrite_output_dir"},
    {"Data is tokenized on all cores, and cached by its content",
     "dataset_prepared_path overwrite_cache preprocessing_num_workers "
     "dataloader_num_workers dataset_num_proc"},
    {"Every step goes to `metrics.jsonl`, TensorBoard, and MLflow if the "
     "operator has set it up",
     "logging_steps report_to plot_loss wandb_project wandb_entity wandb_name "
     "wandb_watch wandb_log_model"},
};

std::map<std::string, std::string> ByTheirKey(
    std::span<const std::pair<const char*, const char*>> table) {
  std::map<std::string, std::string> keys;
  for (const auto& [ours, theirs] : table) {
    for (const auto key : absl::StrSplit(theirs, ' '))
      keys[std::string(key)] = ours;
  }
  return keys;
}

}  // namespace

const std::map<std::string, std::string>& ForeignKeys() {
  static const auto kKeys = ByTheirKey(kEquivalents);
  return kKeys;
}

const std::map<std::string, std::string>& KeysWithNoEquivalent() {
  static const auto kKeys = ByTheirKey(kLacking);
  return kKeys;
}

}  // namespace lockstep
