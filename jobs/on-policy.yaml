# A student learns to call tools from recorded answers, and then follows a teacher on its own episodes. It runs on a CPU.
# This teacher is poor with tools, so success falls with the KL: see docs/on-policy.md.
#   python jobs/on_policy_data.py runs/tool-tasks.jsonl && kdhpc run jobs/on-policy.yaml
output: runs/on-policy
data:
  path: runs/tool-tasks.jsonl
  chat_template: chatml-tools  # SmolLM2's own drops tool calls
  keep: [expected]
  eval_fraction: 0.15
teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
student: {model: HuggingFaceTB/SmolLM2-135M}
arms:
  sft:
    loss: {ce: 1}
    train: {batch: 10, lr: 3.0e-4, eval_every: 100}
  on-policy:
    student: {arm: sft}
    loss: {reverse_kl: 1}
    train: {steps: 6, batch: 16, lr: 1.0e-4, eval_every: 6}
    on_policy:
      tools: [calculator, convert_unit, time_zone, weather, exchange_rate, translate]
      start: first
      expected: expected
      max_new_tokens: 96
      eval_prompts: 24
