// A canvas that zooms and moves, and tells clicks from drags. Its content has flat coordinates about (0, 0).
class Pane {
  zoom = 1;
  shift = [0, 0];
  marks = [];

  constructor(canvas, extent, onPick) {
    Object.assign(this, { canvas, extent, context: canvas.getContext("2d") });
    new ResizeObserver(() => this.redraw()).observe(canvas);
    let start = null, last = null, isDrag = false;
    canvas.onpointerdown = event => {
      start = last = this.placeOf(event);
      isDrag = event.button !== 0;
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = event => {
      const place = this.placeOf(event);
      if (!start || !(isDrag ||= Math.hypot(place[0] - start[0], place[1] - start[1]) > 4)) return;
      this.drag(place[0] - last[0], place[1] - last[1], event);
      last = place;
      this.redraw();
    };
    canvas.onpointerup = () => {
      if (start && !isDrag) onPick(this.pick(start));
      start = null;
    };
    canvas.onpointercancel = () => { start = null; };
    canvas.oncontextmenu = event => event.preventDefault();
    canvas.onwheel = event => {
      event.preventDefault();
      const place = this.placeOf(event), held = this.toContent(place);
      this.zoom = Math.min(40, Math.max(0.2, this.zoom * 1.2 ** -Math.sign(event.deltaY)));
      this.shift = this.toCanvas(held).map((moved, i) => this.shift[i] + place[i] - moved);
      this.redraw();
    };
  }

  get size() { return [this.canvas.clientWidth, this.canvas.clientHeight]; }
  get scale() { return this.zoom * Math.min(...this.size.map((side, i) => side / this.extent[i])); }
  toCanvas(flat) { return this.size.map((side, i) => side / 2 + this.shift[i] + flat[i] * this.scale); }
  toContent(place) { return this.size.map((side, i) => (place[i] - side / 2 - this.shift[i]) / this.scale); }
  drag(right, down) { this.shift = [this.shift[0] + right, this.shift[1] + down]; }

  placeOf(event) {
    const box = this.canvas.getBoundingClientRect();
    return [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height].map((share, i) => share * this.size[i]);
  }

  redraw() {
    this.request ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.request = null;
    [this.canvas.width, this.canvas.height] = this.size;
    this.paint();
    const context = this.context;
    context.font = "bold 14px system-ui";
    for (const [index, mark] of this.marks.entries()) {
      if (!mark) continue;
      const [x, y, isHidden] = this.locate(mark);
      const ring = new Path2D();
      ring.arc(x, y, 6, 0, 2 * Math.PI);
      Object.assign(context, { globalAlpha: isHidden ? 0.3 : 1, strokeStyle: "#000", lineWidth: 4 });
      context.stroke(ring);
      context.strokeText(index + 1, x + 9, y - 7);
      Object.assign(context, { strokeStyle: "#6fffb0", fillStyle: "#6fffb0", lineWidth: 2 });
      context.stroke(ring);
      context.fillText(index + 1, x + 9, y - 7);
    }
  }
}

// Its marks are OpenCV's pixels, where (0, 0) is the middle of the top left one.
class FramePane extends Pane {
  constructor(canvas, picture, onPick) {
    super(canvas, [picture.naturalWidth, picture.naturalHeight], onPick);
    this.picture = picture;
  }

  paint() {
    const corner = this.toCanvas(this.extent.map(side => -side / 2));
    this.context.drawImage(this.picture, ...corner, ...this.extent.map(side => side * this.scale));
  }

  pick(place) {
    const flat = this.toContent(place);
    if (flat.some((value, i) => Math.abs(value) > this.extent[i] / 2)) return null;
    return flat.map((value, i) => value + (this.extent[i] - 1) / 2);
  }

  locate(pixel) { return this.toCanvas(pixel.map((value, i) => value - (this.extent[i] - 1) / 2)); }
}
