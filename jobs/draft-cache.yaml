# Five layers and the last state of Qwen3-4B at every token, for the trainer of a speculative-decoding draft model.
# That is 31 kB a token, or 31 TB for a billion: see the plan first.
#
#   kdhpc plan jobs/draft-cache.yaml
#   kdhpc teach jobs/draft-cache.yaml && kdhpc finalize jobs/draft-cache.yaml
#   kdhpc cache export runs/draft-cache/cache runs/draft-deepspec --format deepspec --split train
#
# Your own trainer needs no export: it reads `kdhpc.open_cache("runs/draft-cache/cache")[i].hidden`.
output: runs/draft-cache
data:
  path: conversations.jsonl # yours, best with answers that Qwen3-4B wrote
  max_tokens: 4096
  eval_fraction: 0.01
  template_args: {enable_thinking: false}
teacher: {model: Qwen/Qwen3-4B}
cache:
  layers: [1, 9, 17, 25, 33]
  last_hidden: true
  positions: all
  # layer_dtype: int8 # 19 kB a token
# `kdhpc run` or `submit` also trains a small model that can draft by itself, from the same cache.
student: {model: Qwen/Qwen3-0.6B}
arms:
  draft: {loss: {forward_kl: {exact: true}}}
