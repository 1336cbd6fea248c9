# Three decision arms: no thinking, latent thinking, and thinking with distillation. See docs/decisions.md.
#
# The data is public, and labelled by the crowd workers of its authors. docs/decisions.md says how to fetch it:
#   StrategyQA (MIT), github.com/eladsegal/strategyqa
#   AQuA-RAT (Apache-2.0), github.com/google-deepmind/AQuA
output: runs/decide
task: decision
data:
  path:
    - {path: data/decisions/strategyqa-*.json*, fields: {id: qid, rationale: facts}}
    - {path: data/decisions/aqua-*.json*, fields: {answer: correct}}
  eval_fraction: 0.15
  max_tokens: 500
teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct}  # or {arm: E1}
student: {model: HuggingFaceTB/SmolLM2-135M}           # or a masked model, such as FacebookAI/roberta-base
train: {epochs: 1, batch: 32, lr: 1.0e-5, new_lr: 1.0e-4}
arms:
  E1: {loss: {ce: 1}}
  E2:
    loss: {ce: 1}
    think: &think {slots: 4, passes: [1, 2, 3, 4], eval_passes: [8], feedback: hidden}
  E3:
    loss: {ce: 1, forward_kl: 0.5, hidden: 1}
    think: *think
report: {metric: ce}
