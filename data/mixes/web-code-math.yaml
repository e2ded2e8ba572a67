# A pretraining mix with an anneal. Use it after the model: `extends: [olmo2-1b.yaml, ../data/mixes/web-code-math.yaml]`.
data:
  paths: []
  sources:
    web: {paths: [data/web/*.npy], weight: 0.85}
    code: {paths: [data/code/*.npy], weight: 0.1}
    math: {paths: [data/math/*.npy], weight: 0.05}
  stages:
    - {at: 3.9e12T, weights: {web: 0.5, code: 0.2, math: 0.3}}
