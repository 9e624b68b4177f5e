"""The language. It knows no primitive.

A generator writes functions (`function`) into a `module`. That gives a `routine`, which is data, and
`printer` makes a shader of it.
"""
