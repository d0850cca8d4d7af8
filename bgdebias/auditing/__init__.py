"""The scene-bias audit: swap the background behind each actor, and measure whether the prediction follows the scene.

A clip passes through `clip_selection` (which clips and scenes), `clip_loader` (decode and segment), `probes` (build
and score its variants), `statistics` (reliance and verdict) and `page`.

The actor is what moves or is detected in a clip, and a scene is the background image of another clip. A swap composites
an actor into a scene. A probe is one kind of variant, as listed in `probes`.

Shapes: T frames of H x W pixels.
"""
