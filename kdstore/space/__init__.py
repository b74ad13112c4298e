"""What a store measures: each space checks points, embeds them in the tree, and gives distances."""
