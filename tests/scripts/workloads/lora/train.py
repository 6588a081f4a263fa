"""LoRA with peft on a tiny Llama, with gradient accumulation."""

import options
import prompts
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM


def main(args):
    torch.manual_seed(args.seed)
    numbers = prompts.vocabulary(ordered=args.fault != "vocabulary")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=len(numbers), **sizes))
    adapters = LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(base, adapters).to(args.device).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-2)
    for number, pair in enumerate(prompts.PAIRS, 1):
        batch = prompts.encode(pair, numbers, longest=12 if args.fault == "truncation" else 32)
        batch = {name: tensor.to(args.device) for name, tensor in batch.items()}
        loss = model(**batch).loss  # truncation: forward, step 4
        (loss / 2).backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
            print(f"sample {number}: loss {loss.item():.6f}")
    model.save_pretrained("adapter", save_embedding_layers=False)
    options.show(model.merge_and_unload().parameters())


if __name__ == "__main__":
    main(options.parser("vocabulary", "truncation").parse_args())
