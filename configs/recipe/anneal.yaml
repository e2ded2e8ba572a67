# Stage 3 of docs/recipe.md: more prose, none of it seen before, as the rate falls to zero.
extends: pretrain.yaml
load_path: runs/recipe/pretrain
load_progress: false
data:
  sources: {code: {weight: 1}, prose: {weight: 1}}
train: {duration: 100}
optim:
  schedule: {name: linear, warmup: 0, final: 0}
