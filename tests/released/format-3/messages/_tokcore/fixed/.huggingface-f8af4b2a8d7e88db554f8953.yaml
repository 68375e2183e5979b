dataset_info:
  description: "Made by tokcore. Content: 5975ffe325daf139cd8f4f590e253209"
