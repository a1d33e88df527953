# model=zero_shot with the names of CIFAR-10's classes, and of five kinds of each.
defaults: [zero_shot, _self_]
name: zero_shot_cifar10
classes:
  - [airplane, airliner, fighter jet, propeller plane, biplane, seaplane]
  - [automobile, car, sports car, sedan, convertible, station wagon]
  - [bird, songbird, ostrich, emu, chicken, wading bird]
  - [cat, kitten, tabby cat, black cat, white cat, house cat]
  - [deer, stag, fawn, elk, moose, reindeer]
  - [dog, puppy, spaniel, terrier, lapdog, chihuahua]
  - [frog, toad, tree frog, bullfrog, green frog, brown toad]
  - [horse, stallion, pony, white horse, horse and rider, brown horse]
  - [ship, boat, cargo ship, speedboat, cruise ship, sailing boat]
  - [truck, lorry, fire engine, trailer truck, dump truck, delivery truck]
