# Continued pretraining. The model section comes from load_path. First:
#   olmo-train prepare TEXT --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --out data/smollm2
load_path: HuggingFaceTB/SmolLM2-135M-Instruct
data: {paths: [data/smollm2/*.npy], seq_len: 512}
train: {duration: 1ep, global_batch_size: 16}
optim: {lr: 1e-4}
