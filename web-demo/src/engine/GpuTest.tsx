// "Test my GPU": every kernel against the CPU reference, and its speed.

import { useState } from "preact/hooks";

import { bytes, duration, flops, percent } from "../shared/format";
import { Badge, Bar, Check, Problem, submitting } from "../shared/parts";
import { type Plan, type Row, type Run, byKernel, hasRun, useKernelRun } from "./kernelRun";
import type { Speed } from "./worker";

const failures = (rows: Row<unknown>[]) => rows.filter(({ reason }) => reason !== undefined).length;
const errorText = (share: number) =>
  share === 0 ? "exact" : share < 0.005 ? "under 1% of the limit" : `${percent(share)} of the limit`;

function Kernel({ name, rows }: { name: string; rows: Row<number>[] }) {
  const [done, failed] = [rows.filter(hasRun).length, failures(rows)];
  const tone = failed > 0 ? "bad" : done === rows.length ? "good" : "plain";
  return (
    <details class="kernel" open={failed > 0}>
      <summary>
        <code>{name}</code>
        <small>{done > failed && errorText(Math.max(...rows.map(({ result }) => result ?? 0)))}</small>
        <Badge tone={tone}>{failed > 0 ? `${failed} failed` : `${done} of ${rows.length}`}</Badge>
      </summary>
      {rows.map(({ name: full, result, reason }) => (
        <div key={full} class="case">
          <span>{full.slice(name.length + 1)}</span>
          <small>{result !== undefined && errorText(result)}</small>
          <Problem>{reason}</Problem>
        </div>
      ))}
    </details>
  );
}

function Speeds({ rows }: { rows: Row<Speed>[] }) {
  return (
    <div class="scrolls">
      <table class="speeds">
        <thead>
          <tr>
            <th>Case</th>
            <th>Time</th>
            <th>Memory</th>
            <th>Arithmetic</th>
          </tr>
        </thead>
        <tbody>
          {rows.map(({ name, result, reason }) => (
            <tr key={name}>
              <td>{name.replace(/ rows=1\b| context=\d+/g, "")}</td>
              {result ? (
                <>
                  <td>{duration(result.seconds * 1000)}</td>
                  <td>{bytes(result.bytes / result.seconds)}/s</td>
                  <td>{result.flops > 0 ? flops(result.flops / result.seconds) : "–"}</td>
                </>
              ) : (
                <td colSpan={3} class="muted">
                  {reason && `Not run: ${reason}`}
                </td>
              )}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

function save(gpu: string, { checks, benchmarks }: Run) {
  const report = { version: 1, device: gpu, browser: navigator.userAgent, checks, benchmarks };
  const href = `data:application/json,${encodeURIComponent(JSON.stringify(report, null, 1))}`;
  Object.assign(document.createElement("a"), { href, download: "weir-gpu-test.json" }).click();
}

function Results({ gpu, run }: { gpu: string; run: Run }) {
  const { state, checks, benchmarks } = run;
  const rows = [...checks, ...benchmarks];
  const [done, failed] = [checks.filter(hasRun).length, failures(checks)];
  return (
    <>
      <section class="card">
        <div class="row apart">
          <h2 aria-live="polite" aria-busy={state === "running"}>
            {done - failed} passed, {failed} failed{done < checks.length && `, ${checks.length - done} not run`}
          </h2>
          {state === "running" ? (
            <small>{rows.find((row) => !hasRun(row))?.name}</small>
          ) : (
            <button class="small" onClick={() => save(gpu, run)}>
              Save as JSON
            </button>
          )}
        </div>
        <Bar share={rows.filter(hasRun).length / rows.length} tone={failed > 0 ? "bad" : "good"} />
      </section>
      <div class="results">
        <section class="card" aria-label="Errors">
          <h2>Largest errors</h2>
          <div>
            {[...byKernel(checks)].map(([name, rows]) => (
              <Kernel key={name} name={name} rows={rows} />
            ))}
          </div>
        </section>
        {benchmarks.length > 0 && (
          <section class="card" aria-label="Speeds">
            <h2>Speeds</h2>
            <small>One token at a context of 4,096, on a quarter of DeepSeek-V4-Flash.</small>
            <Speeds rows={benchmarks} />
          </section>
        )}
      </div>
    </>
  );
}

export function GpuTest({ gpu }: { gpu: string }) {
  const [plan, setPlan] = useState<Plan>({ filter: "", isQuick: false, measures: true });
  const { run, start, stop } = useKernelRun();
  const isRunning = run?.state === "running";
  return (
    <div class="page">
      <form class="card" onSubmit={submitting(() => (isRunning ? stop() : start(plan)))}>
        <h2 class="headline">Test my GPU</h2>
        <p class="muted">
          Runs each of Weir's WGSL kernels, DeepSeek-V4's attention, experts and indexer among them, and compares its
          output with the CPU reference on identical inputs.
        </p>
        <div class="row controls">
          <button class={isRunning ? "" : "primary"}>{isRunning ? "Stop" : "Run the tests"}</button>
          <input
            aria-label="Only these cases"
            placeholder="All cases, or only: moe, attention"
            value={plan.filter}
            onInput={(event) => setPlan({ ...plan, filter: event.currentTarget.value })}
          />
          <Check
            label="One case of each kernel"
            checked={plan.isQuick}
            onChange={(isQuick) => setPlan({ ...plan, isQuick })}
          />
          <Check
            label="Measure speeds"
            checked={plan.measures}
            onChange={(measures) => setPlan({ ...plan, measures })}
          />
        </div>
      </form>
      <Problem>{run?.problem}</Problem>
      {run && run.checks.length + run.benchmarks.length > 0 && <Results gpu={gpu} run={run} />}
    </div>
  );
}
