# A linear head on wavelet scattering coefficients, which are fixed and fitted to nothing.
name: scattering
_target_: gradbound.models.scattering
scales: 2 # of the wavelets; each is twice as large as the one before
cells: 7 # coefficients are averaged over cells × cells parts of the image
bands: 5 # how many spatial frequencies are kept, up to `cells`
harmonics: 2 # the highest frequency that is kept over the eight angles, up to 3
deskew: false # true: first centre, straighten and scale a bright figure on a dark ground
mirror: false # true: drop what changes sign in a mirror image; for photographs, not for writing
