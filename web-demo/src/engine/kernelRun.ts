// One run of "Test my GPU": the kernel cases, then the benchmarks.

import { useRef, useState } from "preact/hooks";

import { reasonOf } from "../shared/format";
import { Thread } from "./thread";
import type { Speed } from "./worker";

export interface Plan {
  /** Only cases whose name contains one of these words, if there are any. */
  filter: string;
  /** Only one small case of each kernel. */
  isQuick: boolean;
  measures: boolean;
}

/** A case has a `result` or a `reason` once it has run. */
export interface Row<T> {
  name: string;
  result?: T;
  reason?: string;
}

export interface Run {
  state: "running" | "done" | "stopped";
  /** A result is the largest error, as a share of its limit. */
  checks: Row<number>[];
  benchmarks: Row<Speed>[];
  problem?: string;
}

export const hasRun = (row: Row<unknown>) => row.result !== undefined || row.reason !== undefined;

export const byKernel = <T extends Row<unknown>>(rows: T[]) =>
  Map.groupBy(rows, ({ name }) => name.split("/")[0] ?? "");

/** The cases named "odd" have the small, awkward shapes. */
const oneOfEach = (rows: Row<never>[]) =>
  [...byKernel(rows).values()].flatMap(
    (cases) => cases.find(({ name }) => /odd.* (few|one)$/.test(name)) ?? cases.slice(0, 1),
  );

async function carryOut(run: Run, thread: Thread, plan: Plan, show: () => void) {
  const wanted = plan.filter
    .split(",")
    .map((word) => word.trim())
    .filter(Boolean);
  const rows = (names: string[]) =>
    names.filter((name) => wanted.length === 0 || wanted.some((word) => name.includes(word))).map((name) => ({ name }));
  const cases = await thread.ask((engine) => engine.cases());
  run.checks = plan.isQuick ? oneOfEach(rows(cases.checks)) : rows(cases.checks);
  run.benchmarks = plan.measures ? rows(cases.benchmarks) : [];
  if (run.checks.length + run.benchmarks.length === 0) throw new Error(`No case's name contains "${plan.filter}".`);

  async function fill<T>(rows: Row<T>[], find: (name: string) => Promise<T>) {
    for (const row of rows) {
      show();
      try {
        row.result = await find(row.name);
      } catch (error) {
        if (thread.hasEnded) throw error;
        row.reason = reasonOf(error);
      }
    }
  }
  await fill(run.checks, (name) => thread.ask((engine) => engine.check(name)));
  await fill(run.benchmarks, (name) => thread.ask((engine) => engine.measure(name)));
}

export function useKernelRun() {
  const [run, setRun] = useState<Run>();
  const thread = useRef<Thread | null>(null);
  async function start(plan: Plan) {
    const own = (thread.current = new Thread());
    const run: Run = { state: "running", checks: [], benchmarks: [] };
    const show = () => setRun({ ...run });
    show();
    try {
      await carryOut(run, own, plan, show);
      run.state = "done";
    } catch (error) {
      Object.assign(run, { state: "stopped", problem: reasonOf(error) });
    }
    own.end();
    show();
  }
  return { run, start: (plan: Plan) => void start(plan), stop: () => thread.current?.end() };
}
