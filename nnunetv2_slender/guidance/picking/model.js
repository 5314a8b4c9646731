const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
const decode = (Type, text) => new Type(Uint8Array.from(atob(text), letter => letter.charCodeAt(0)).buffer);

// The model without perspective. It is drawn here, not by WebGL, and a click reads the same depth buffer.
class ModelPane extends Pane {
  // Right, down and ahead, in LPS: the patient is seen from the front, head up.
  axes = [[1, 0, 0], [0, 0, -1], [0, 1, 0]];

  constructor(canvas, onPick) {
    super(canvas, [1.7 * data.size, 1.7 * data.size], onPick);
    this.surfaces = data.surfaces.map(({ colour, vertices, normals, faces }) => ({
      colour,
      vertices: decode(Float32Array, vertices),
      normals: decode(Float32Array, normals),
      faces: decode(Uint32Array, faces),
      isShown: true,
    }));
    const turns = { ArrowLeft: [0, 2, -1], ArrowRight: [0, 2, 1], ArrowUp: [1, 2, -1], ArrowDown: [1, 2, 1], q: [0, 1, -1], e: [0, 1, 1] };
    canvas.onkeydown = event => {
      const turn = turns[event.key] ?? turns[event.key.toLowerCase()];
      if (!turn || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      this.turn(turn[0], turn[1], turn[2] * Math.PI / 12);
      this.redraw();
    };
  }

  turn(i, j, angle) {
    const [a, b, cos, sin] = [this.axes[i], this.axes[j], Math.cos(angle), Math.sin(angle)];
    this.axes[i] = a.map((_, k) => cos * a[k] - sin * b[k]);
    this.axes[j] = a.map((_, k) => sin * a[k] + cos * b[k]);
  }

  drag(right, down, event) {
    if (event.shiftKey || event.buttons > 1) return super.drag(right, down);
    this.turn(0, 2, right / 120);
    this.turn(1, 2, down / 120);
  }

  paint() {
    const image = new ImageData(...this.size);
    this.depths = new Float32Array(image.width * image.height).fill(Infinity);
    for (const surface of this.surfaces.filter(each => each.isShown)) this.paintSurface(surface, image);
    this.context.putImageData(image, 0, 0);
  }

  paintSurface({ vertices, normals, faces, colour }, { width, height, data: pixels }) {
    const along = (vectors, [x, y, z], scale, offset) => new Float32Array(vectors.length / 3).map(
      (_, i) => offset + scale * (x * vectors[3 * i] + y * vectors[3 * i + 1] + z * vectors[3 * i + 2]));
    const [xs, ys] = this.toCanvas([0, 0]).map((middle, i) => along(vertices, this.axes[i], this.scale, middle - 0.5));
    const zs = along(vertices, this.axes[2], 1, 0), lights = along(normals, this.axes[2], -0.75, 0.25);
    for (let i = 0; i < faces.length; i += 3) {
      const a = faces[i], b = faces[i + 1], c = faces[i + 2];
      const area = (xs[b] - xs[a]) * (ys[c] - ys[a]) - (xs[c] - xs[a]) * (ys[b] - ys[a]);
      if (area >= 0) continue;  // It faces away.
      const left = Math.max(0, Math.ceil(Math.min(xs[a], xs[b], xs[c]))), right = Math.min(width - 1, Math.max(xs[a], xs[b], xs[c]));
      const top = Math.max(0, Math.ceil(Math.min(ys[a], ys[b], ys[c]))), bottom = Math.min(height - 1, Math.max(ys[a], ys[b], ys[c]));
      for (let y = top; y <= bottom; y++) for (let x = left; x <= right; x++) {
        const u = ((xs[b] - x) * (ys[c] - y) - (xs[c] - x) * (ys[b] - y)) / area;
        const v = ((xs[c] - x) * (ys[a] - y) - (xs[a] - x) * (ys[c] - y)) / area;
        const w = 1 - u - v, depth = u * zs[a] + v * zs[b] + w * zs[c], at = y * width + x;
        if (Math.min(u, v, w) < -1e-6 || depth >= this.depths[at]) continue;
        this.depths[at] = depth;
        const light = u * lights[a] + v * lights[b] + w * lights[c];
        for (let k = 0; k < 3; k++) pixels[4 * at + k] = light * colour[k];
        pixels[4 * at + 3] = 255;
      }
    }
  }

  depthAt([x, y]) { return this.depths[Math.floor(y) * this.canvas.width + Math.floor(x)] ?? Infinity; }

  pick(place) {
    this.draw();  // A redraw may still be due.
    const seen = [...this.toContent(place.map(value => Math.floor(value) + 0.5)), this.depthAt(place)];
    if (seen[2] === Infinity) return null;
    return data.centre.map((middle, i) => middle + dot(seen, this.axes.map(axis => axis[i])));
  }

  locate(point) {
    const seen = this.axes.map(axis => dot(axis, point) - dot(axis, data.centre));
    const place = this.toCanvas(seen);
    return [...place, seen[2] > this.depthAt(place) + 0.03 * data.size];
  }
}
