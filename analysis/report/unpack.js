// Reads the tables and curves that packing.py wrote.

async function decompress(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).arrayBuffer();
}

async function unpackTable(packed) {
  return JSON.parse(new TextDecoder().decode(await decompress(packed)));
}

// Returns a function from a curve's index to its x, mean and stderr. A gap is null.
async function unpackCurves(packed) {
  const buffers = await Promise.all([packed.xRanges, packed.scales, packed.steps].map(decompress));
  const xRanges = new Float64Array(buffers[0]);
  const scales = new Float32Array(buffers[1]);
  const steps = packed.precise ? new Uint16Array(buffers[2]) : new Uint8Array(buffers[2]);
  const levels = packed.precise ? 2 ** 16 : 2 ** 8;
  const curves = xRanges.length / 3;

  // The means come first, and then the standard errors.
  function decodeSeries(index, count) {
    const [low, high, logarithmic] = scales.subarray(3 * index, 3 * index + 3);
    const values = [];
    let level = 0;
    for (let i = 0; i < count; i++) {
      level = (level + steps[index * packed.width + i]) % levels;
      const value = low + ((level - 1) / (levels - 2)) * (high - low);
      if (level === 0) values.push(null);
      else values.push(logarithmic ? Math.exp(value) : value);
    }
    return values;
  }

  return (index) => {
    const [first, last, count] = xRanges.subarray(3 * index, 3 * index + 3);
    const spacing = count > 1 ? (last - first) / (count - 1) : 0;
    const x = Array.from({ length: count }, (_, i) => first + i * spacing);
    return { x, mean: decodeSeries(index, count), stderr: decodeSeries(curves + index, count) };
  };
}
