"""A rendered laparoscopic video with known poses.

It judges the overlay, so it shares no geometry with it: no mesh, no rasteriser and no projection.
"""
