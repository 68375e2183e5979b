dataset_info:
  description: "Made by tokcore. Content: 1aed325a1c5c050a4118c99c00d10909"
  features:
  - {"name": "text", "dtype": "string"}
  - {"name": "id", "dtype": "string"}
  - {"name": "score", "dtype": "float64"}
