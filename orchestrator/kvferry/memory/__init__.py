"""What a device holds: weights, cache and working memory."""
