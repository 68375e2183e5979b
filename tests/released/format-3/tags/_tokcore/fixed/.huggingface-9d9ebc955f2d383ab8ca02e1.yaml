dataset_info:
  description: "Made by tokcore. Content: 76eb90bc9975b40c3fb8e9cb82d5936c"
