dataset_info:
  description: "Made by tokcore. Content: 91141eb2e26b784d41abfa196de7d06d"
  features:
  - {"name": "text", "dtype": "string"}
  - {"name": "id", "dtype": "string"}
  - {"name": "score", "dtype": "float64"}
