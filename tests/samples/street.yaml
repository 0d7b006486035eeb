format_version: 1
things:
  car:
    wheel: [rim]
    door*: []
    window: []
  sofa|couch: []
stuff: [road, café]
