# CLIP's zero-shot classifier, as a head on its frozen image encoder. Its weights never saw
# your data, so use posterior.prior=independent. Needs the extra `pretrained`, and pixels in [0, 1].
name: zero_shot
_target_: gradbound.models.zero_shot
# NAME@REVISION on the Hugging Face Hub, or local-dir:FOLDER
backbone: timm/vit_base_patch32_clip_224.openai@a6f597a30f7b82c51704746581f9a4e41421e878
classes: null # a name, or a list of names, for each class in the order of the labels
class_gain: 1 # widens the prior along the directions in which the classes differ
name_gain: 1 # the same, along the other directions in which their names differ
width: null # of a hidden layer that corrects the linear head; it suits holding out
templates: # CLASS stands for the name of a class
  - a photo of a CLASS.
  - a photo of the CLASS.
  - a blurry photo of a CLASS.
  - a pixelated photo of a CLASS.
  - a low resolution photo of a CLASS.
  - a cropped photo of a CLASS.
  - a close-up photo of a CLASS.
  - a thumbnail of a CLASS.
