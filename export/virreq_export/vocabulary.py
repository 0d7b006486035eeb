"""Everyday words that a label has to beat before it may claim a cell, and better wordings for a few weak labels."""

TEMPLATES = ["a photo of a {}."]  # the mean of several is no better, and each costs a run of the text graph
PHRASES = ["{part} of a {parent}", "{parent} {part}"]


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


# What surrounds things.
BACKGROUNDS = _words(
    """sky, cloud, wall, floor, ceiling, ground, road, pavement, grass, field, tree, bush, leaves, forest, wood, sea,
    river, water, mountain, rock, sand, snow, dirt, gravel, building, house, roof, fence, railing, window, door,
    curtain, cabinet, shelf, countertop, carpet, tiles, bricks, cloth, paper, metal, shadow, darkness,
    blurry background, railway, bridge, stairs, stadium, room, street"""
)

THINGS = _words(
    """person, man, woman, child, crowd, dog, cat, horse, cow, sheep, pig, deer, monkey, rabbit, lion, elephant, bear,
    bird, duck, fish, insect, snake, car, van, lorry, bus, tractor, train, bicycle, motorbike, boat, aeroplane, cart,
    table, desk, chair, sofa, bed, pillow, blanket, towel, bench, wardrobe, lamp, mirror, painting, poster, sign,
    pole, streetlight, tower, tent, flag, statue, fireplace, stove, fridge, sink, bathtub, toilet, bin, box, basket,
    bag, bottle, jar, cup, glass, bowl, plate, tray, pan, cutlery, vase, flower, plant, fruit, vegetables, bread,
    meat, dessert, meal, book, screen, computer, keyboard, phone, camera, clock, machine, tool, cable, pipe, toy,
    ball, guitar, hat, helmet, shoe, umbrella, text"""
)

# Inside an object: what is left of it when its named parts are taken away, and the parts of most things.
REMAINDERS = _words("body, side, top, bottom, front, surface")
PARTS = _words(
    """head, face, hair, neck, chest, belly, back, arm, hand, leg, foot, tail, wing, fur, skin, clothes, wheel,
    window, door, roof, light, handle, seat, lid, frame, panel, screen, button"""
)

_PEOPLE = _words("person, man, woman, child, person in a shirt, person in jeans, person in a jacket")
# Captions rarely say "person" of someone in plain view.
WORDINGS = dict.fromkeys(_words("person, persons, people, human, humans, pedestrian, pedestrians"), _PEOPLE)
