- id: ffn-inspect-check
  name: ffn-inspect check
  description: Check a checkpoint's files, config and FFN tensors. `args` names the model's folder.
  entry: ffn-inspect check
  language: python
  # A shard or a config cannot be judged alone, so a change to any of them checks the whole folder.
  pass_filenames: false
  args: [.]
  files: '(\.safetensors|pytorch_model.*\.bin|\.(safetensors|bin)\.index.*\.json|config\.json|params\.json)$'
