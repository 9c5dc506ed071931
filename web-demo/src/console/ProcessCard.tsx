// One router or worker: its health, queue, pool and cache tiers.

import type { ComponentChildren } from "preact";

import { bytes, count, duration, exact, percent, words } from "../shared/format";
import { Badge, Bar, Problem, type Tone } from "../shared/parts";
import type { Load, Process } from "./observe";

const HEALTH_TONES: Record<Process["health"], Tone> = { ready: "good", draining: "warn", stuck: "bad", failed: "bad" };

function Gauge({ name, value, children }: { name: string; value: string; children?: ComponentChildren }) {
  return (
    <div class="gauge">
      <dt>{name}</dt>
      <dd>{value}</dd>
      {children}
    </div>
  );
}

function Tier({ name, used, capacity }: { name: string; used: number; capacity: number }) {
  return (
    <Gauge name={name} value={capacity > 0 ? `${bytes(used)} of ${bytes(capacity)}` : "off"}>
      <Bar share={used / capacity} />
    </Gauge>
  );
}

function Gauges({ load, hasTiers }: { load: Load; hasTiers: boolean }) {
  const waiting = exact(load.queued) + (load.longest_wait_ms > 0 ? `, longest ${duration(load.longest_wait_ms)}` : "");
  const cached = load.evictable_tokens > 0 ? ` + ${count(load.evictable_tokens)} cached` : "";
  return (
    <dl class="gauges">
      <Gauge name="Running" value={`${exact(load.running)} of ${exact(load.max_running)}`}>
        <Bar share={load.running / load.max_running} />
      </Gauge>
      <Gauge name="Queued" value={waiting}>
        <Bar share={load.queued / load.max_running} tone="warn" />
      </Gauge>
      <Gauge name="KV pool" value={`${count(load.used_tokens)}${cached} of ${count(load.pool_tokens)} tokens`}>
        <Bar share={load.used_tokens / load.pool_tokens} faint={load.evictable_tokens / load.pool_tokens} />
      </Gauge>
      {hasTiers && <Tier name="Host cache" used={load.host_bytes} capacity={load.host_capacity_bytes} />}
      {hasTiers && <Tier name="Disk cache" used={load.disk_bytes} capacity={load.disk_capacity_bytes} />}
    </dl>
  );
}

export function ProcessCard({ process }: { process: Process }) {
  const { name, role, error, health, load, cards } = process;
  return (
    <section class={`card process ${role}`} aria-label={name}>
      <header class="row">
        <h2>{role === "regular" ? "Worker" : words(role)}</h2>
        <small class="name">{name.replace(`${role}@`, "")}</small>
        <Badge tone={error ? "bad" : HEALTH_TONES[health]}>{error ? "Unreachable" : words(health)}</Badge>
      </header>
      {error ? (
        <Problem>{error}</Problem>
      ) : (
        <>
          <Gauges load={load} hasTiers={role !== "router"} />
          {cards.map(({ uuid, name, temperature_c: heat, power_w: power, throttled }) => (
            <small key={uuid}>
              {[name, heat !== null && `${count(heat)} °C`, power !== null && `${count(power)} W`]
                .filter(Boolean)
                .join(" · ")}{" "}
              {throttled.length > 0 && <Badge tone="warn">{throttled.map(words).join(", ")}</Badge>}
            </small>
          ))}
          <small class="totals">
            {role !== "router" && `Expected wait ${duration(Math.round(load.predicted_wait_ms))} · `}
            Cache hits {percent(load.cache_hit_rate)} · RAM {bytes(process.resident_bytes)}
          </small>
        </>
      )}
    </section>
  );
}
