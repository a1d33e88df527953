defaults: [gaussian_mixture, _self_]

name: gaussian_mixture_100
classes: 100
