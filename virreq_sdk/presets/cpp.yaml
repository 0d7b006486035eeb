# The classes of Cityscapes Panoptic Parts (Meletis and colleagues, 2020), as used in Visual Recognition by Request.
format_version: 1
things:
  person: [torso, head, arm, leg]
  rider: [torso, head, arm, leg]
  car: [window, wheel, light, license plate, chassis]
  truck: [window, wheel, light, license plate, chassis]
  bus: [window, wheel, light, license plate, chassis]
  train: []
  motorcycle: []
  bicycle: []
stuff: [road, sidewalk, building, wall, fence, pole, traffic light, traffic sign, vegetation, terrain, sky]
