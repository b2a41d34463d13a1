# Models without weights that check their own cache. They come with kvferry.
models:
  witness-glm: {family: glm-dsa, platforms: [cpu]}
  witness-v4: {family: deepseek-v4, platforms: [cpu]}
