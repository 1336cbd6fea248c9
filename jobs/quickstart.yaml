# A few minutes on two CPU cores. `make quickstart` writes the data and runs this file.
output: runs/quickstart
data:
  path: runs/quickstart.jsonl
  eval_fraction: 0.15
# float32, because many CPUs are slow in bfloat16. On a GPU, leave both types out.
teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct, dtype: float32}
student: {model: HuggingFaceTB/SmolLM2-135M}
train: {epochs: 1, batch: 8, lr: 1.0e-4, dtype: float32}
arms:
  sft: {loss: {ce: 1}}
  kd: {loss: {forward_kl: 1}}
