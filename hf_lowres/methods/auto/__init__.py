"""Automatic search over the other stages for the methods that improve the dev score."""
