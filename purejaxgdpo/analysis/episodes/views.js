const views = [];

function hasWebGl() {
  const canvas = document.createElement("canvas");
  return Boolean(canvas.getContext("webgl2") ?? canvas.getContext("webgl"));
}

// One robot, in trimesh's viewer. That page keeps its three.js scene, camera and controls in global variables.
class View {
  constructor(figure, episode) {
    this.episode = episode;
    this.frame = add(figure, "iframe", { title: `${episode.label} in 3D`, srcdoc: viewers[episode.viewer].page });
    const waiting = setInterval(() => {
      if (!this.frame.contentWindow.controls) return;
      clearInterval(waiting);
      this.prepare(this.frame.contentWindow, viewers[episode.viewer]);
    }, 30);
  }

  prepare(inside, { colors, floor }) {
    const { THREE, scene, camera, controls } = (this.inside = inside);
    const { size, poses } = this.episode;
    for (const [name, [red, green, blue, opacity]] of Object.entries(colors)) {
      const color = new THREE.Color(red, green, blue).lerp(new THREE.Color(0.5, 0.5, 0.5), 0.3); // Black shows no shape.
      const look = { color, opacity, transparent: opacity < 1, flatShading: true, shininess: 10 };
      scene.getObjectByName(name).material = new THREE.MeshPhongMaterial(look);
    }
    inside.tracklight.intensity = 0;
    scene.add(new THREE.HemisphereLight(0xffffff, 0x333340, 0.9), new THREE.DirectionalLight(0xffffff, 0.6));
    scene.children.at(-2).position.set(0, 0, 1);
    scene.children.at(-1).position.set(1, -2, 2);
    this.tile = 2 ** Math.round(Math.log2(size / 1.5));
    const squares = new THREE.DataTexture(Uint8Array.from([1, 0, 0, 1].flatMap((x) => [128, 136, 152, 40 + 40 * x])), 2, 2);
    Object.assign(squares, { wrapS: THREE.RepeatWrapping, wrapT: THREE.RepeatWrapping, needsUpdate: true }).repeat.set(12, 12);
    const ground = new THREE.MeshBasicMaterial({ map: squares, transparent: true });
    this.grid = new THREE.Mesh(new THREE.PlaneGeometry(12 * this.tile, 12 * this.tile), ground);
    this.floor = new THREE.Group().add(this.grid);
    if (floor !== null) {
      const [x, y, z, w, ...axis] = floor;
      this.floor.position.set(x, y, z);
      this.floor.quaternion.set(...axis, w);
      scene.add(this.floor);
    }
    this.bodies = Array.from({ length: poses[0].length / 7 }, (_, body) => scene.getObjectByName(`body${body}`));
    const pale = new THREE.MeshPhongMaterial({ color: 0x2e9e5b, opacity: 0.4, transparent: true, flatShading: true });
    this.ghost = this.episode.ghost ? this.bodies.map((body, index) => (index ? body?.clone() : null)) : [];
    for (const body of this.ghost.filter(Boolean)) {
      body.traverse((part) => Object.assign(part, { name: `ghost-${part.name}`, material: pale }));
      scene.add(body);
    }
    Object.assign(camera, { fov: 35, near: size / 50, far: size * 100 }).updateProjectionMatrix();
    this.reset();
    inside.renderer.domElement.style.touchAction = "pan-y"; // A swipe up or down scrolls the page.
    controls.rotateSpeed = 3;
    controls.addEventListener("change", () => this.share());
    views.push(this);
    this.paint();
  }

  reset() {
    const { camera, controls } = this.inside;
    camera.up.set(0, 0, 1);
    controls.target.set(0, 0, 0);
    camera.position.set(0.95, -1.9, 0.65).multiplyScalar(this.episode.size / Math.min(1, camera.aspect));
  }

  // The horizon stays level, and all views turn together.
  share() {
    const { camera, controls } = this.inside;
    const offset = camera.position.clone().sub(controls.target);
    for (const { inside } of views) {
      const isTurned = inside.camera.position.clone().sub(inside.controls.target).distanceTo(offset) > 1e-6;
      if (!isTurned && inside.camera.up.z === 1) continue;
      inside.camera.position.copy(inside.controls.target).add(offset);
      inside.camera.up.set(0, 0, 1);
      inside.camera.lookAt(inside.controls.target);
      inside.render();
    }
  }

  paint() {
    this.inside.scene.background.set(themed("page"));
    this.show();
  }

  show() {
    const { camera, controls, THREE } = this.inside;
    const [pose, ghost, middle] = ["poses", "ghost", "middle"].map((name) => this.episode[name]?.[stepOf(this.episode)]);
    place(this.bodies, pose);
    place(this.ghost, ghost);
    // The robot stays at the origin and the world moves, so that the camera is the user's alone.
    this.inside.scene.position.copy(new THREE.Vector3(...middle).negate());
    const onFloor = new THREE.Vector3(...middle).sub(this.floor.position).applyQuaternion(this.floor.quaternion.clone().conjugate());
    this.grid.position.copy(onFloor.setZ(0).divideScalar(this.tile).round().multiplyScalar(this.tile));
    if (camera.parent) camera.removeFromParent();
    camera.lookAt(controls.target);
    this.inside.render();
  }
}

function place(bodies, pose) {
  bodies.forEach((body, index) => {
    const [x, y, z, w, ...axis] = pose.slice(7 * index, 7 * index + 7);
    body?.position.set(x, y, z);
    body?.quaternion.set(...axis, w).normalize();
  });
}
