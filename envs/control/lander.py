"""The lunar lander of Berkeley's CS294-112 homework 2: six actions and a pad that moves.

Bodies, engines and fuel costs are those of Gymnasium's continuous lander without wind.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import Box2D
import gymnasium as gym
import numpy as np

FPS = 50
PIXELS_PER_METRE = 30.0
PIXEL = 1 / PIXELS_PER_METRE
WIDTH, HEIGHT = 600 / PIXELS_PER_METRE, 400 / PIXELS_PER_METRE
TERRAIN_X = [WIDTH / 10 * point for point in range(11)]
PAD_HEIGHT = HEIGHT / 4
HULL = [(-14, 17), (-17, 0), (-17, -10), (17, -10), (17, 0), (14, 17)]  # in pixels
LEG_AWAY, LEG_DOWN = 20 * PIXEL, 18 * PIXEL
MAX_STEPS = 1000
COAST = 1  # the action that fires no engine

SKY, GROUND, BODY, FLAG, FLAME = "#0b1026", "#d9d9de", "#8066e6", "#e6c800", "#ff8c32"
OVERSAMPLING = 2  # Pillow does not antialias, so frames are drawn larger and then reduced.

# A throttle of 0.75 gives the main engine 87.5% of its power, and a side engine 75%.
MAIN_POWER, SIDE_POWER = 0.875, 0.75
MAIN_IMPULSE, SIDE_IMPULSE = 13.0 * MAIN_POWER, 0.6 * SIDE_POWER
MAIN_FUEL, SIDE_FUEL = 0.3 * MAIN_POWER, 0.03 * SIDE_POWER


class _GroundContacts(Box2D.b2ContactListener):
    """Whether the hull has ever touched the ground, and whether each leg last met or left it."""

    def __init__(self) -> None:
        super().__init__()
        self.crashed = False
        self.legs = [0.0, 0.0]

    def BeginContact(self, contact: Any) -> None:
        leg = contact.fixtureB.userData  # Box2D puts the ground's edge first
        if leg is None:
            self.crashed = True
        else:
            self.legs[leg] = 1.0

    def EndContact(self, contact: Any) -> None:
        leg = contact.fixtureB.userData
        if leg is not None:
            self.legs[leg] = 0.0


class CourseLander(gym.Env):
    """Action `a` fires the main engine if `a >= 3`; `a % 3` is left, neither or right engine.

    Observations: position (2), velocity (2), angle, angular velocity, leg contacts (2), pad centre.
    `reset(options={"pad": k})` puts the pad on terrain point `k`, from 1 to 9.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = gym.spaces.Discrete(6)
        # Box2D moves a body at most 2 m and a quarter turn a step, which bounds all of these.
        high = np.array([2, 200, 20, 20, 1600, 32, 1, 1, 1], np.float32)
        self.observation_space = gym.spaces.Box(-high, high)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        # A new world, because a used one retains the order of its old contacts.
        self._world = Box2D.b2World(gravity=(0, -10))
        self._world.contactListener = self._contacts = _GroundContacts()
        self._build_terrain((options or {}).get("pad") or int(self.np_random.integers(1, 10)))
        self._build_lander()
        self._jitter = self._draw_jitter(self.np_random)
        self._shaping = 0.0
        self._steps = -1  # the step that settles the legs is not the agent's
        return self.step(COAST)[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < 6:
            raise ValueError(f"The lander's actions are 0 to 5, not {action!r}")
        self.last_action = action = int(action)
        fuel = self._fire(action >= 3, action % 3 - 1)
        self._world.Step(1 / FPS, 180, 60)
        self._steps += 1

        hull = self.hull
        position, velocity = hull.position, hull.linearVelocity
        self._x, self._y, self._angle = position.x, position.y, hull.angle
        x = (self._x - WIDTH / 2) / (WIDTH / 2)
        y = (self._y - (PAD_HEIGHT + LEG_DOWN)) / (WIDTH / 2)
        vx, vy = velocity.x * (WIDTH / 2 / FPS), velocity.y * (HEIGHT / 2 / FPS)
        angular_velocity = hull.angularVelocity * (20 / FPS)
        left, right = self._contacts.legs
        pad = self._pad_observation
        observation = np.array(
            (x, y, vx, vy, self._angle, angular_velocity, left, right, pad), np.float32
        )

        error = math.hypot(x - pad, y) + math.hypot(vx, vy) + abs(self._angle)
        shaping = 10 * (left + right) - 100 * error
        reward, self._shaping = shaping - self._shaping - fuel, shaping

        if self._contacts.crashed or abs(x) >= 1:
            return observation, -100.0, True, False, {}
        on_site = y <= 0 and self.pad[0] <= self._x <= self.pad[1]
        asleep, out_of_time = not hull.awake, self._steps >= MAX_STEPS
        if on_site and (asleep or out_of_time or (left and right)):
            return observation, 100.0, True, False, {}
        return observation, reward, asleep, out_of_time, {}

    def render(self) -> Any:
        return None if self.render_mode is None else _draw_lander(self)

    def _fire(self, main: bool, side: int) -> float:
        """Apply the engines' impulses, and return the cost of their fuel.

        `side` is −1 or 1 for a side engine, or 0 for neither.
        """
        along, across = next(self._jitter)
        if not (main or side):
            return 0.0
        sin, cos = math.sin(self._angle), math.cos(self._angle)
        if main:
            reach = 4 * PIXEL + 2 * along
            dx, dy = sin * reach - cos * across, -cos * reach - sin * across
            nozzle = (self._x + dx, self._y + dy)
            self.hull.ApplyLinearImpulse((-dx * MAIN_IMPULSE, -dy * MAIN_IMPULSE), nozzle, True)
        if side:
            reach = 3 * across + side * 12 * PIXEL
            dx, dy = sin * along - cos * reach, -cos * along - sin * reach
            # 17 against 14 is Gymnasium's asymmetry, which the course shares.
            nozzle = (self._x + dx - sin * 17 * PIXEL, self._y + dy + cos * 14 * PIXEL)
            self.hull.ApplyLinearImpulse((-dx * SIDE_IMPULSE, -dy * SIDE_IMPULSE), nozzle, True)
        return (MAIN_FUEL if main else 0.0) + (SIDE_FUEL if side else 0.0)

    @staticmethod
    def _draw_jitter(rng: np.random.Generator) -> Iterator[list[float]]:
        """Yield each step's scatter of the exhaust, drawn 128 at a time, which is faster."""
        while True:
            yield from (rng.uniform(-1, 1, (128, 2)) * PIXEL).tolist()

    def _build_terrain(self, pad: int) -> None:
        """Create random ground, which is flat around the terrain point with index `pad`."""
        heights = self.np_random.uniform(0, HEIGHT / 2, len(TERRAIN_X) + 1).tolist()
        for point in range(pad - 2, pad + 3):
            heights[point] = PAD_HEIGHT  # point -1 is the spare height, which smooths point 0
        self.terrain = [
            (x, 0.33 * (heights[i - 1] + heights[i] + heights[i + 1]))
            for i, x in enumerate(TERRAIN_X)
        ]
        self.pad = (TERRAIN_X[pad - 1], TERRAIN_X[pad + 1])
        self._pad_observation = (TERRAIN_X[pad] - WIDTH / 2) / (WIDTH / 2)
        edge = Box2D.b2EdgeShape(vertices=[(0, 0), (WIDTH, 0)])
        ground = self._world.CreateStaticBody(shapes=edge)
        slope = Box2D.b2FixtureDef(shape=edge, friction=0.1)
        for start, end in pairwise(self.terrain):
            edge.vertex1, edge.vertex2 = start, end
            ground.CreateFixture(slope)

    def _build_lander(self) -> None:
        """Create the hull, with a random initial force, and its two sprung legs."""

        def add_body(x: float, angle: float, **fixture: Any) -> Any:
            # These bits make it collide with the ground alone.
            part = Box2D.b2FixtureDef(categoryBits=0x10, maskBits=0x01, **fixture)
            return self._world.CreateDynamicBody(position=(x, HEIGHT), angle=angle, fixtures=part)

        outline = Box2D.b2PolygonShape(vertices=[(x * PIXEL, y * PIXEL) for x, y in HULL])
        self.hull = add_body(WIDTH / 2, 0.0, shape=outline, density=5.0, friction=0.1)
        self.hull.ApplyForceToCenter(self.np_random.uniform(-1000, 1000, 2).tolist(), True)
        strut = Box2D.b2PolygonShape(box=(2 * PIXEL, 8 * PIXEL))
        self.legs = []
        for index, (side, lower, upper) in enumerate([(-1, 0.4, 0.9), (1, -0.9, -0.4)]):
            x = WIDTH / 2 - side * LEG_AWAY
            leg = add_body(x, side * 0.05, shape=strut, density=1.0, userData=index)
            spring = Box2D.b2RevoluteJointDef(
                bodyA=self.hull,
                bodyB=leg,
                localAnchorA=(0, 0),
                localAnchorB=(side * LEG_AWAY, LEG_DOWN),
                enableMotor=True,
                maxMotorTorque=40,
                motorSpeed=0.3 * side,
                enableLimit=True,
                lowerAngle=lower,
                upperAngle=upper,
            )
            self._world.CreateJoint(spring)
            self.legs.append(leg)


def _draw_lander(env: CourseLander) -> np.ndarray:
    """Return the current frame, as (height, width, 3) uint8."""
    from PIL import Image, ImageDraw

    scale = PIXELS_PER_METRE * OVERSAMPLING
    image = Image.new("RGB", (round(WIDTH * scale), round(HEIGHT * scale)), SKY)
    canvas = ImageDraw.Draw(image)

    def fill_polygon(points: Iterable[tuple[float, float]], colour: str) -> None:
        canvas.polygon([(x * scale, (HEIGHT - y) * scale) for x, y in points], colour)

    fill_polygon([(0, 0), *env.terrain, (WIDTH, 0)], GROUND)
    for x in env.pad:
        foot, top = PAD_HEIGHT - 0.1, PAD_HEIGHT + 1.6
        fill_polygon([(x - 0.02, foot), (x - 0.02, top), (x + 0.02, top), (x + 0.02, foot)], GROUND)
        fill_polygon([(x, top), (x + 0.8, top - 0.2), (x, top - 0.4)], FLAG)

    flames = []
    if env.last_action >= 3:
        flames.append([(-0.2, -0.33), (0.2, -0.33), (0, -1.3)])
    if side := env.last_action % 3 - 1:
        flames.append([(-side * 0.45, 0.5), (-side * 0.5, 0.3), (-side * 1.1, 0.45)])
    for flame in flames:
        fill_polygon([env.hull.transform * point for point in flame], FLAME)
    for body in (*env.legs, env.hull):
        fill_polygon([body.transform * point for point in body.fixtures[0].shape.vertices], BODY)
    return np.array(image.reduce(OVERSAMPLING))
