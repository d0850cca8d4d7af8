"""Image analysis with OpenCV and NumPy. Nothing here imports mmaction2 or needs a trained model.

Four detectors answer different questions about what moves:

- `frame_differencing`: how much moves, and when? It compares consecutive frames as they are decoded, at a tenth of
  the cost of the others, and misses an actor at rest. Used by `scan`, `review` and `events`.
- `frame_selection`: which frames of a long clip show the action? It ranks thumbnails by their foreground area, and
  always returns some frames. Used by `SampleActiveFrames`, and for the previews on the HTML pages.
- `activity`: in which segments of a recording is an actor present, moving or at rest? It applies absolute thresholds
  to the foreground area, and may return no segment. Used by `events`.
- `segmentation`: which pixels belong to the actor? It works on a few frames from anywhere in a clip, and is the only
  one that compensates for camera motion. Used by `WatchActor`, `ActorCrop`, `ActorSwap` and `audit`.

`frame_selection` and `activity` share the `BackgroundModel` of `background_subtraction`. Each detector takes its
thresholds as a frozen dataclass. Stored models were fitted on the outputs of `frame_selection`, `segmentation`,
`actor_views` and `motion_descriptors` with the default parameters, so those outputs must not change.

Unless a docstring says otherwise, a frame is uint8 RGB `[H, W, 3]`, a mask is bool `[H, W]`, and a clip has T frames of
H rows and W columns. A level is the unit of 8-bit intensity, from 0 to 255. The actor is the moving person or animal.
A thumbnail is a frame downscaled to a short side of `image_ops.THUMBNAIL_SHORT_SIDE_PX`.
"""
