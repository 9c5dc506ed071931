// Weir in the browser: a static page that runs the engine on WebGPU.

import { render } from "preact";

import { Shell, type View } from "../shared/Shell";
import { GpuTest } from "./GpuTest";
import { LocalChat } from "./LocalChat";

import "./engine.css";

/** The GPU that the engine will be given, if there is one. */
async function findGpu(): Promise<string | undefined> {
  if (!("gpu" in navigator)) return undefined;
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" }).catch(() => null);
  if (!adapter) return undefined;
  const { description, vendor, architecture, isFallbackAdapter } = adapter.info;
  return (
    (description || `${vendor} ${architecture}`.trim() || "GPU") + (isFallbackAdapter ? " (software, on the CPU)" : "")
  );
}

function NoWebGpu() {
  return (
    <div class="page slim">
      <h2 class="headline">This browser offers no WebGPU</h2>
      <p class="muted">Weir needs it to run a model, or its kernel tests, on your GPU.</p>
      <section class="card">
        <h3>How to get it</h3>
        <ul class="advice">
          {!isSecureContext && (
            <li>
              <strong>Open this page over HTTPS or at localhost.</strong> Browsers hide WebGPU from any other address.
            </li>
          )}
          <li>Use a current Chrome, Edge, Safari or Firefox, with hardware acceleration on.</li>
          <li>
            In Chrome or Edge on Linux, enable <code>chrome://flags/#enable-unsafe-webgpu</code> and{" "}
            <code>chrome://flags/#enable-vulkan</code>. <code>chrome://gpu</code> says what is blocked.
          </li>
          <li>
            In Firefox, set <code>dom.webgpu.enabled</code> in <code>about:config</code>.
          </li>
          <li>
            Or leave the browser out: <code>weir serve</code> and <code>weir selftest</code> run the same code.
          </li>
        </ul>
      </section>
    </div>
  );
}

const gpu = await findGpu();
const views: View[] = [
  { id: "chat", title: "Chat", render: () => (gpu ? <LocalChat /> : <NoWebGpu />) },
  { id: "test", title: "Test my GPU", render: () => (gpu ? <GpuTest gpu={gpu} /> : <NoWebGpu />) },
];
render(
  <Shell views={views}>
    <span class="model">{gpu}</span>
  </Shell>,
  document.body,
);
