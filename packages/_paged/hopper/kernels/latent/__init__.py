"""MLA's kernel. One group of warps copies; a leading one takes the scores and half of the latent's
channels; and a following one the other half, with the leader's weights.
"""
