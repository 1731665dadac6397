// Runs a grid: one thread block at a time, and in it one warp at a time up to the next barrier.
#include <utility>

#include "core/warp.h"

namespace {

constexpr u32 kUnwritten = 0xdeadbeef;
constexpr u64 kEndless = 1 << 27;  // instructions of one warp between two barriers

const Instruction& fetch(Launch& launch, u32 index) {
  if (index >= launch.length) trap("it jumps to %#x, which is outside the kernel", 16 * index);
  if (!launch.code[index].run && !launch.decode(index)) trap("%s", "the next instruction cannot be decoded");
  return launch.code[index];
}

// Of a warp's paths, the least patient runs first and then the earliest. So paths meet again where they
// should.
bool choose_path(Launch& launch, Warp& warp) {
  auto& paths = warp.other_paths;
  if (warp.path.lanes) paths.push_back(warp.path);
  if (paths.empty()) return false;
  for (Path& path : paths) {
    path.alone = path.alone && fetch(launch, path.next).patience != kReconverges;
    if (!path.alone) continue;
    warp.path = std::exchange(path, paths.back());
    paths.pop_back();
    return true;
  }
  u64 best = ~0ull;
  for (const Path& path : paths)
    best = std::min(best, u64(fetch(launch, path.next).patience) << 32 | path.next);
  warp.path = {u32(best), 0};
  const auto joins = [&](const Path& path) {
    if (path.next == warp.path.next) warp.path.lanes |= path.lanes;
    return path.next == warp.path.next;
  };
  paths.erase(std::remove_if(paths.begin(), paths.end(), joins), paths.end());
  return true;
}

// Runs until the warp waits at a barrier or has exited.
void run_warp(Launch& launch, Warp& warp) {
  warp.waiting = false;
  for (u64 count = 0; !warp.waiting; ++count) {
    if ((!warp.path.lanes || !warp.other_paths.empty()) && !choose_path(launch, warp)) return;
    if (count == kEndless) trap("%s", "a warp seems to loop forever");
    const Instruction& op = fetch(launch, warp.path.next);
    launch.failed_at = warp.path.next;
    ++launch.executed[warp.path.next++];
    warp.active = warp.path.lanes & warp.condition(op.guard);
    if (warp.active) op.run(warp, op);
  }
}

void start_warp(Warp& warp, Block& block, u32 first_thread) {
  for (Words& words : warp.registers) words = each([](int) { return kUnwritten; });
  std::fill_n(warp.predicates, kPredicates, kUnwritten);
  warp.registers[kZeroRegister] = {};
  warp.predicates[kTruePredicate] = kAllLanes;
  warp.block = &block;
  warp.first_thread = first_thread;
  warp.path = {0, where([&](int lane) { return first_thread + lane < block.launch.threads; })};
}

void run_block(Block& block, std::vector<Warp>& warps) {
  block.shared.assign(block.launch.shared_bytes, -1);
  block.local.assign(u64(block.launch.stack_bytes) * block.launch.threads, -1);
  for (u32 n = 0; n < warps.size(); ++n) start_warp(warps[n], block, n * kLanes);
  do {
    block.arrivals = block.votes = 0;
    for (Warp& warp : warps) run_warp(block.launch, warp);
    block.last_arrivals = block.arrivals, block.last_votes = block.votes;
  } while (block.arrivals);
}

// Tells the race check which bytes the launch has read and written.
const char* find_race(Block& block) {
  std::vector<Run>& runs = block.runs;
  for (const Run& run : block.open_runs)
    if (run.end) runs.push_back(run);
  std::sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) {
    return std::pair(a.writes, a.start) < std::pair(b.writes, b.start);
  });
  for (auto next = runs.begin(); next != runs.end();) {
    Run joined = *next;
    for (; next != runs.end() && next->writes == joined.writes && next->start <= joined.end; ++next)
      joined.end = std::max(joined.end, next->end);
    if (const char* race = block.launch.touch(joined.start, joined.end, joined.writes)) return race;
  }
  return nullptr;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) bool run_grid(Launch* launch) {
  Block block{*launch};
  block.last_touched.resize(launch->length);
  block.open_runs.resize(launch->length);
  std::vector<Warp> warps((launch->threads + kLanes - 1) / kLanes);
  try {
    for (block.index = 0; block.index < launch->grid; ++block.index) run_block(block, warps);
    launch->race = find_race(block);
    return true;
  } catch (const std::runtime_error& error) {
    snprintf(launch->failure, sizeof launch->failure, "in thread block %u, %s", block.index, error.what());
    return false;
  }
}
