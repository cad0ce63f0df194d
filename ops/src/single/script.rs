//! Writes the short GPU programs that single operations and golden cases run as.

use tilesim_isa::gpu::address::{DYNAMIC_SHARED_START, PARAMETERS, RANK_SHIFT, global_base};
use tilesim_isa::gpu::alu::{AluOp, Comparison, IntOp};
use tilesim_isa::gpu::barrier::{BarrierOp, Fence};
use tilesim_isa::gpu::mbarrier::{Mbarrier, MbarrierOp};
use tilesim_isa::gpu::memory::{MemoryOp, Transfer};
use tilesim_isa::gpu::tma::{BulkCopy, Completion, TmaOp};
use tilesim_isa::gpu::{
    Address, GlobalBuffer, Guard, Instruction, Op, Program, Reg, Shape, Space, Special,
};
use tilesim_isa::target::Gpu;
use tilesim_isa::{SiteId, Sites};

use tilesim_emulator::{Buffers, Checks, Options, Report, Stop};

/// A straight-line program for one cluster, with the global buffers that it works on.
///
/// Shared offsets count from the start of dynamic shared memory, which is 1024-aligned.
#[doc(hidden)]
pub struct Script {
    program: Program,
    buffers: Vec<Vec<u8>>,
    guard: Option<Reg>,
    /// The shared offset of an mbarrier of the script's own, and how often it has been used.
    mbarrier: u32,
    phases: u64,
}

impl Script {
    /// `threads` is per block. The script's mbarrier lies after the `shared_bytes`.
    pub fn new(chip: &'static Gpu, blocks: u32, threads: u32, shared_bytes: u32) -> Script {
        let mbarrier = shared_bytes.next_multiple_of(8);
        let shape = Shape {
            grid: [blocks, 1, 1],
            cluster: [blocks, 1, 1],
            block: [threads, 1, 1],
            shared_bytes: mbarrier + 8,
        };
        let program = Program {
            chip,
            device: tilesim_isa::gpu::Device::ALONE,
            shape,
            instructions: Vec::new(),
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
            is_ptx: false,
            producer: tilesim_isa::Producer::Mosaic,
            shared_buffers: Vec::new(),
            tmem_buffers: Vec::new(),
            stand_ins: Default::default(),
            sites: Sites::default(),
            site: SiteId::UNKNOWN,
        };
        let mut script = Script { program, buffers: Vec::new(), guard: None, mbarrier, phases: 0 };
        let count = script.constant(1);
        script
            .in_first_thread(|script| script.on_mbarrier(MbarrierOp::Init { count, is_v1: false }));
        script.synchronize();
        script
    }

    /// Runs the program, and returns every buffer in the order in which they were added.
    pub fn run(mut self) -> Result<Vec<Vec<u8>>, Stop> {
        self.synchronize();
        let buffers = Buffers {
            inputs: Vec::new(),
            outputs: self.buffers.iter_mut().map(Vec::as_mut_slice).collect(),
        };
        let mut options = Options::default();
        options.checks = Checks::Off;
        tilesim_emulator::gpu::run(&[self.program], buffers, &options, &mut Report::default())?;
        Ok(self.buffers)
    }

    pub fn chip(&self) -> &'static Gpu {
        self.program.chip
    }

    /// Adds a global buffer, and returns its address.
    pub fn buffer(&mut self, name: &str, bytes: Vec<u8>) -> u64 {
        let shape = vec![bytes.len() as u64];
        self.program.global_buffers.push(GlobalBuffer {
            name: name.into(),
            element_bits: 8,
            shape,
            starts_defined: true,
            unwritten: None,
        });
        self.buffers.push(bytes);
        global_base(self.buffers.len() - 1)
    }

    /// Passes a tensor map, or anything else, by value.
    pub fn parameter(&mut self, bytes: &[u8]) -> Address {
        let start = self.program.parameters.len().next_multiple_of(128);
        self.program.parameters.resize(start, 0);
        self.program.parameters.extend(bytes);
        Address::new(Space::Generic, self.constant(PARAMETERS + start as u64), None)
    }

    pub fn emit(&mut self, op: Op) {
        let guard = self.guard.map(|predicate| Guard { predicate, negated: false });
        self.program.instructions.push(Instruction { op, guard, site: SiteId::UNKNOWN });
    }

    fn register(&mut self, wide: bool) -> Reg {
        let reg = Reg::new(self.program.slots, wide);
        self.program.slots += 1 + u32::from(wide);
        reg
    }

    /// New 32-bit registers.
    pub fn words(&mut self, count: usize) -> Box<[Reg]> {
        (0..count).map(|_| self.register(false)).collect()
    }

    pub fn constant(&mut self, value: u64) -> Reg {
        if let Some(&(reg, _)) = self.program.constants.iter().find(|constant| constant.1 == value)
        {
            return reg;
        }
        let reg = self.register(value > u32::MAX.into());
        self.program.constants.push((reg, value));
        reg
    }

    pub fn special(&mut self, which: Special) -> Reg {
        let dst = self.register(false);
        self.emit(Op::Special { dst, which });
        dst
    }

    /// `base + index * stride`, in 64 bits.
    pub fn offset(&mut self, base: Reg, index: Reg, stride: u64) -> Reg {
        let (stride, dst) = (self.constant(stride), self.register(true));
        self.emit(Op::Alu { op: AluOp::Int(IntOp::Mul, 64), dst, src: [index, stride, index] });
        self.emit(Op::Alu { op: AluOp::Int(IntOp::Add, 64), dst, src: [dst, base, dst] });
        dst
    }

    /// Emits `body` for the threads in which `which` is below `limit`.
    pub fn where_below(&mut self, which: Special, limit: u32, body: impl FnOnce(&mut Script)) {
        let outer = self.guard.take();
        let (value, limit, dst) =
            (self.special(which), self.constant(limit.into()), self.register(false));
        self.emit(Op::Alu {
            op: AluOp::Compare(Comparison::LessUnsigned, 32),
            dst,
            src: [value, limit, value],
        });
        if let Some(outer) = outer {
            self.emit(Op::Alu { op: AluOp::Int(IntOp::And, 1), dst, src: [dst, outer, dst] });
        }
        self.guard = Some(dst);
        body(self);
        self.guard = outer;
    }

    /// Emits `body` for the first thread of each block.
    pub fn in_first_thread(&mut self, body: impl FnOnce(&mut Script)) {
        self.where_below(Special::ThreadId(0), 1, body);
    }

    /// Makes all that the cluster has done visible to all that it does next.
    pub fn synchronize(&mut self) {
        self.emit(Op::Fence(Fence::AsyncProxy { shared: true, global: true }));
        self.emit(Op::Barrier(BarrierOp::ClusterArrive { relaxed: false }));
        self.emit(Op::Barrier(BarrierOp::ClusterWait));
    }

    /// An address in the block's own shared memory.
    pub fn shared(&mut self, offset: u32) -> Address {
        let (start, rank) = (
            self.constant((DYNAMIC_SHARED_START + offset).into()),
            self.special(Special::ClusterRank),
        );
        Address::new(Space::Shared, self.offset(start, rank, 1 << RANK_SHIFT), None)
    }

    /// The block's part of global memory in which each block has `stride` bytes.
    pub fn per_block(&mut self, address: u64, stride: u64) -> Address {
        let (start, rank) = (self.constant(address), self.special(Special::ClusterRank));
        Address::new(Space::Generic, self.offset(start, rank, stride), None)
    }

    /// The script's mbarrier, which needs one arrival per phase.
    pub fn mbarrier(&mut self) -> Address {
        self.shared(self.mbarrier)
    }

    fn on_mbarrier(&mut self, op: MbarrierOp) {
        let address = self.mbarrier();
        self.emit(Op::Mbarrier(Box::new(Mbarrier::new(address, op))));
    }

    /// Makes the phase's one arrival, in each block, and announces its bytes.
    pub fn expect_bytes(&mut self, bytes: u32) {
        let (state, count, expect_bytes) =
            (self.register(false), self.constant(1), Some(self.constant(bytes.into())));
        self.in_first_thread(|script| {
            script.on_mbarrier(MbarrierOp::Arrive {
                state,
                count,
                expect_bytes,
                may_complete: true,
                drops: false,
            })
        });
    }

    /// Every thread waits for the mbarrier's next phase.
    pub fn wait(&mut self) {
        let phase = self.constant(self.phases % 2);
        self.phases += 1;
        self.on_mbarrier(MbarrierOp::Wait { phase });
        self.synchronize();
    }

    /// Fills the start of each block's shared memory with its share of `images`, unswizzled.
    /// A share is a multiple of 16 bytes.
    pub fn fill_shared(&mut self, images: Vec<u8>) {
        let bytes = images.len() as u64 / u64::from(self.program.shape.blocks_per_cluster());
        let address = self.buffer("shared memory", images);
        self.expect_bytes(bytes as u32);
        let (dst, src, bytes) =
            (self.shared(0), self.per_block(address, bytes), self.constant(bytes));
        let completion =
            Some(Completion { mbarrier: self.mbarrier(), multicast: None, paired: false });
        self.in_first_thread(|script| {
            script.emit(Op::Tma(Box::new(TmaOp::Copy(BulkCopy::new(dst, src, bytes, completion)))))
        });
        self.wait();
    }

    /// Adds a buffer that gets the first `bytes` of each block's shared memory, a multiple of 16.
    pub fn dump_shared(&mut self, bytes: u32) {
        let address = self.buffer(
            "shared memory",
            vec![0; (bytes * self.program.shape.blocks_per_cluster()) as usize],
        );
        self.synchronize();
        let (dst, src, bytes) =
            (self.per_block(address, bytes.into()), self.shared(0), self.constant(bytes.into()));
        self.in_first_thread(|script| {
            script.emit(Op::Tma(Box::new(TmaOp::Copy(BulkCopy::new(dst, src, bytes, None)))))
        });
    }

    /// Gives each thread of the cluster its share of `words`, in registers.
    pub fn load_words(&mut self, name: &str, words: &[u32]) -> Box<[Reg]> {
        let registers = self.words(words.len() / self.threads());
        let address = self.buffer(name, words.iter().flat_map(|word| word.to_le_bytes()).collect());
        self.transfer_words(address, &registers, |dst, address, transfer| MemoryOp::Load {
            dst,
            address,
            transfer,
        });
        registers
    }

    /// Adds a buffer that gets each thread's `registers`, thread after thread.
    pub fn store_words(&mut self, name: &str, registers: &[Reg]) {
        let address = self.buffer(name, vec![0; 4 * registers.len() * self.threads()]);
        self.transfer_words(address, registers, |src, address, transfer| MemoryOp::Store {
            src,
            address,
            transfer,
        });
    }

    fn threads(&self) -> usize {
        (self.program.shape.blocks_per_cluster() * self.program.shape.threads_per_block()) as usize
    }

    fn transfer_words(
        &mut self,
        address: u64,
        registers: &[Reg],
        op: fn(Box<[Reg]>, Address, Transfer) -> MemoryOp,
    ) {
        let per_thread = 4 * registers.len() as u64;
        let block = self
            .per_block(address, per_thread * u64::from(self.program.shape.threads_per_block()))
            .base;
        let (thread, one) = (self.special(Special::ThreadId(0)), self.constant(1));
        let mut base = self.offset(block, thread, per_thread);
        for chunk in registers.chunks(Transfer::MAX_BYTES / 4) {
            let transfer = Transfer::weak(4 * chunk.len() as u8, 4);
            self.emit(Op::Memory(op(
                chunk.into(),
                Address::new(Space::Generic, base, None),
                transfer,
            )));
            base = self.offset(base, one, Transfer::MAX_BYTES as u64);
        }
    }
}
