# A task, an evaluation and tools of your own, beside a normal arm: see docs/extending.md. From the repository's root:
#   python -m examples.shop runs/errands.jsonl && kdhpc run examples/job.yaml
output: runs/example
data:
  path: runs/errands.jsonl
  chat_template: chatml-tools  # SmolLM2's own drops tool calls
  keep: [item, count]
  eval_fraction: 0.15
teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
student: {model: HuggingFaceTB/SmolLM2-135M}
arms:
  sft:
    loss: {ce: 1}
    train: {batch: 8, lr: 3.0e-4}
  encoder:
    task: examples.encoder.task:EncoderTask
    options: {layer: 15, width: 128}
    train: {epochs: 30, batch: 16, lr: 1.0e-2}
  shopping:
    student: {arm: sft}
    loss: {reverse_kl: 1}
    train: {steps: 4, batch: 8, eval_every: 4}
    on_policy:
      tools: ["examples.shop:stock", "examples.shop:Basket"]
      start: first
      max_new_tokens: 48
      eval_prompts: 16
