# A software agent, distilled from a mixture of experts that no node can hold.
#
#   kdhpc plan jobs/coder-480b.yaml --site my-site.yaml
#   kdhpc submit jobs/coder-480b.yaml --site my-site.yaml
#
# The teacher's weights are 960 GB. In the site file, give each of its tasks 32 H100s or 16 H200s:
#
#   stages:
#     teach: {nodes: 4, gpus: 8}   # with H200s, 2 nodes
output: runs/coder-480b
data:
  path: trajectories/*.jsonl # yours: `messages` and `tools`
  # where: {resolved: true}
  # group_by: instance_id # so that no task is in both splits
  max_tokens: 131072
  eval_fraction: 0.02
teacher:
  model: Qwen/Qwen3-Coder-480B-A35B-Instruct
  sharding: zero3 # each rank reads its own slice of the weights, and its own conversations
cache:
  # 12 kB a supervised token. It gives later arms the whole distribution, at any temperature, without the teacher.
  last_hidden: true
student:
  model: Qwen/Qwen3-4B-Instruct-2507 # the teacher's vocabulary, and a context that holds these trajectories
train: {epochs: 2, batch: 32, lr: 1.0e-5, zero: 3}
arms:
  sft: {loss: {ce: 1}}
  kd: {loss: {forward_kl: 1}}
  exact: {loss: {forward_kl: {exact: true}}}
