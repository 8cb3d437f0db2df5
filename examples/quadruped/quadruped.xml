<mujoco model="quadruped">
  <!-- An 8 kg dog with three position servos in each leg. Only its feet touch the floor. -->
  <compiler angle="radian"/>
  <option timestep="0.005" iterations="2" ls_iterations="5">
    <flag eulerdamp="disable"/>
  </option>
  <default>
    <geom contype="0" conaffinity="0" rgba="0.3 0.35 0.45 1"/>
    <joint axis="0 1 0" damping="0.5" armature="0.01"/>
    <position kp="25" forcerange="-18 18"/>
    <default class="hip">
      <joint axis="1 0 0" range="-0.7 0.7"/>
      <geom type="sphere" size="0.04" mass="0.4"/>
    </default>
    <default class="thigh">
      <joint range="-0.6 2.2"/>
      <geom type="capsule" fromto="0 0 0 0 0 -0.18" size="0.02" mass="0.45"/>
    </default>
    <default class="shin">
      <joint range="-2.6 -0.6"/>
      <geom type="capsule" fromto="0 0 0 0 0 -0.18" size="0.012" mass="0.12"/>
    </default>
    <default class="foot">
      <geom type="sphere" pos="0 0 -0.18" size="0.02" mass="0.03" conaffinity="1" friction="0.8"/>
    </default>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="20 20 0.1" contype="1" friction="0.8" rgba="0.9 0.9 0.9 1"/>
    <body name="trunk" pos="0 0 0.27">
      <freejoint/>
      <geom type="box" size="0.17 0.06 0.04" mass="4" rgba="0.9 0.55 0.15 1"/>
      <body name="front_left_hip" pos="0.17 0.06 0">
        <joint name="front_left_hip" class="hip"/>
        <geom class="hip"/>
        <body name="front_left_thigh" pos="0 0.06 0">
          <joint name="front_left_thigh" class="thigh"/>
          <geom class="thigh"/>
          <body name="front_left_shin" pos="0 0 -0.18">
            <joint name="front_left_knee" class="shin"/>
            <geom class="shin"/>
            <geom name="front_left_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="front_right_hip" pos="0.17 -0.06 0">
        <joint name="front_right_hip" class="hip"/>
        <geom class="hip"/>
        <body name="front_right_thigh" pos="0 -0.06 0">
          <joint name="front_right_thigh" class="thigh"/>
          <geom class="thigh"/>
          <body name="front_right_shin" pos="0 0 -0.18">
            <joint name="front_right_knee" class="shin"/>
            <geom class="shin"/>
            <geom name="front_right_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_left_hip" pos="-0.17 0.06 0">
        <joint name="rear_left_hip" class="hip"/>
        <geom class="hip"/>
        <body name="rear_left_thigh" pos="0 0.06 0">
          <joint name="rear_left_thigh" class="thigh"/>
          <geom class="thigh"/>
          <body name="rear_left_shin" pos="0 0 -0.18">
            <joint name="rear_left_knee" class="shin"/>
            <geom class="shin"/>
            <geom name="rear_left_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_right_hip" pos="-0.17 -0.06 0">
        <joint name="rear_right_hip" class="hip"/>
        <geom class="hip"/>
        <body name="rear_right_thigh" pos="0 -0.06 0">
          <joint name="rear_right_thigh" class="thigh"/>
          <geom class="thigh"/>
          <body name="rear_right_shin" pos="0 0 -0.18">
            <joint name="rear_right_knee" class="shin"/>
            <geom class="shin"/>
            <geom name="rear_right_foot" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="front_left_hip"/>
    <position joint="front_left_thigh"/>
    <position joint="front_left_knee"/>
    <position joint="front_right_hip"/>
    <position joint="front_right_thigh"/>
    <position joint="front_right_knee"/>
    <position joint="rear_left_hip"/>
    <position joint="rear_left_thigh"/>
    <position joint="rear_left_knee"/>
    <position joint="rear_right_hip"/>
    <position joint="rear_right_thigh"/>
    <position joint="rear_right_knee"/>
  </actuator>
  <keyframe>
    <key name="standing" qpos="0 0 0.27 1 0 0 0 0 0.8 -1.6 0 0.8 -1.6 0 0.8 -1.6 0 0.8 -1.6"/>
  </keyframe>
</mujoco>
