//! Random accesses and barriers leave the same findings and histories with the shortcut as without.

use tilesim_isa::gpu::barrier::Fence;
use tilesim_isa::gpu::{Device, Instruction, Op, Program, Shape};
use tilesim_isa::{Producer, SiteId, Sites, target};

use super::super::memory::Space;
use super::super::{Races, Rules};
use super::*;
use crate::check::Waivers;
use crate::gpu::events::{Barrier, Queue};
use crate::gpu::machine::{Access, ClusterId, Effect, SharedPointer, Threads};
use crate::gpu::memory::{Footprint, Scattered};
use crate::random::Random;
use crate::verdict::Evidence;

const BYTES: u32 = 2048;
const WARPS: u32 = 3;

fn program(is_ptx: bool) -> (Program, Vec<SiteId>) {
    let mut sites = Sites::default();
    let ids = (0..4).map(|_| sites.push(sites[SiteId::UNKNOWN].clone())).collect();
    let block = [32 * WARPS, 1, 1];
    let program = Program {
        chip: &target::H100,
        device: Device::ALONE,
        shape: Shape { grid: [1; 3], cluster: [1; 3], block, shared_bytes: BYTES },
        instructions: vec![Instruction { op: Op::Exit, guard: None, site: SiteId::UNKNOWN }],
        slots: 0,
        constants: Vec::new(),
        local_bytes: 0,
        local_arrays: Vec::new(),
        register_bounds: Default::default(),
        residency: Default::default(),
        constant_window: 0..0,
        parameters: Vec::new(),
        global_buffers: Vec::new(),
        address_map: Default::default(),
        statics: Vec::new(),
        is_ptx,
        producer: if is_ptx { Producer::Triton } else { Producer::Mosaic },
        shared_buffers: Vec::new(),
        tmem_buffers: Vec::new(),
        stand_ins: Default::default(),
        sites,
        site: SiteId::UNKNOWN,
    };
    (program, ids)
}

fn access(races: &mut Races, random: &mut Random, actor: u32, site: SiteId) {
    let by = |route| Access { actor, threads: Threads::Warp, route, atomic: false, site };
    let effect = [Effect::Read, Effect::Read, Effect::Write, Effect::SilentWrite]
        [random.next() as usize % 4];
    let (places, rows) =
        (Scattered::random(random, None, BYTES), Scattered::random(random, Some(16), BYTES));
    let at = SharedPointer { offset: rows.lowest.offset % 1024, ..rows.lowest };
    match random.next() % 6 {
        0 | 1 => races.shared_scattered(by(Route::Generic), effect, &places, places.lanes),
        2 => races.shared_rows(by(Route::Generic), effect, &rows, rows.lanes),
        3 => races.shared_bytes(by(Route::Generic), effect, at, 4 << (random.next() % 8)),
        4 => {
            races.warps[actor as usize].threads.copies.issue(rows.lanes);
            races.shared_scattered(by(Route::ThreadCopy), Effect::Write, &rows, rows.lanes);
            races.commit_group(actor, Queue::ThreadCopies);
            races.await_groups(actor, Queue::ThreadCopies, (random.next() % 4 / 3) as u32);
        }
        _ => {
            let footprint = Footprint::of_lines(8, 32, |line, byte| at.offset + 128 * line + byte);
            races.shared_chunks(by(Route::Wgmma), Effect::Read, at, &footprint);
            races.commit_group(actor, Queue::Wgmma);
            races.await_groups(actor, Queue::Wgmma, (random.next() % 4 / 3) as u32);
        }
    }
}

/// What was found, each granule's history, and how many granules the shortcut had at the end.
fn run(seed: u64, coarse: Coarse) -> (String, Vec<Vec<(Record, u16)>>, u32) {
    let ((program, sites), mut random) = (program(seed.is_multiple_of(2)), Random(seed));
    let rules = Rules::new(&program, Waivers::of(&Default::default(), program.producer), true);
    let mut races = Races::new(&rules, ClusterId { device: 0, number: 0 });
    races.coarse[0] = coarse;
    for _ in 0..40 {
        let (actor, site) = (random.next() as u32 % WARPS, sites[random.next() as usize % 4]);
        access(&mut races, &mut random, actor, site);
        // Each access is judged afresh, as after any other in between.
        races.shadow.forget_transitions();
        if random.next() % 4 != 0 {
            races.fence(actor, Fence::AsyncProxy { shared: true, global: false });
        }
        if std::mem::take(&mut races.has_released) {
            races.warps[actor as usize].threads.tick();
        }
        if random.next() % 4 <= seed / 2 % 4 {
            let barrier = Barrier::Named { block: 0, id: 0 };
            (0..WARPS).for_each(|warp| races.arrive(warp, barrier, true, false));
            races.complete(barrier);
        }
    }
    let (mut histories, mut kept) = (Vec::new(), 0);
    let first = Space::Shared(0).first_granule() / PAGE as u64;
    for page in 0..BYTES as usize / GRANULE / PAGE {
        let records = races.coarse[0].page(page).records.iter();
        kept += records.fold(0, |all, entry| all | entry.granules).count_ones();
        races.coarse[0].refine(&mut races.shadow, first, page, u64::MAX);
        for granule in 0..PAGE {
            races.shadow.take_if(first + page as u64, 1 << granule, |history, _| {
                histories.push(history.to_vec());
                false
            });
        }
    }
    let mut evidence = Evidence::default();
    races.doubts.hand_over(&program, &mut evidence);
    let waivers = Vec::from_iter(rules.waivers.used());
    (format!("{:?} {waivers:?} {evidence:?}", races.found.new), histories, kept)
}

#[test]
fn the_shortcut_changes_no_finding_and_no_history() {
    let mut kept = 0;
    for seed in 0..600 {
        let [expected, found] = [Coarse::unused(), Coarse::default()].map(|it| run(seed, it));
        assert_eq!(found.0, expected.0, "seed {seed}");
        assert!(found.1 == expected.1, "seed {seed}");
        assert_eq!(expected.2, 0);
        kept += found.2;
    }
    assert!(kept > 600 * 30, "the shortcut has had only {kept} granules");
}
