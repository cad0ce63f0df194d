//! Runs instructions on given shared and tensor memories, and reads CuTe's layouts.

use tilesim::{Error, Report};

use crate::kernel::Ptx;

/// The lines of `cute_sm100.txt` and `cute_forms.txt` that start with `prefix`, in words.
pub fn figures(prefix: &str) -> Vec<Vec<&'static str>> {
    let all = concat!(include_str!("cute_sm100.txt"), include_str!("cute_forms.txt"));
    let lines = all.lines().filter(|line| line.starts_with(prefix));
    lines.map(|line| line.split(' ').collect()).collect()
}

/// The words after `name` on its line.
pub fn figure(name: &str) -> Vec<&'static str> {
    figures(&format!("{name} "))[0][1..].to_vec()
}

/// Pairs of size and stride.
pub struct Layout(Vec<(usize, usize)>);

impl Layout {
    pub fn parse(text: &str) -> Layout {
        let (shape, stride) = text.split_once(':').unwrap();
        let numbers = |list: &str| -> Vec<usize> {
            list.trim_matches(['(', ')']).split(',').map(|word| word.parse().unwrap()).collect()
        };
        Layout(numbers(shape).into_iter().zip(numbers(stride)).collect())
    }

    pub fn size(&self) -> usize {
        self.0.iter().map(|mode| mode.0).product()
    }

    pub fn at(&self, mut coordinate: usize) -> usize {
        assert!(coordinate < self.size());
        let term = |&(size, stride): &(usize, usize)| {
            let digit = coordinate % size;
            coordinate /= size;
            digit * stride
        };
        self.0.iter().map(term).sum()
    }
}

/// A matrix in shared memory, with the descriptor that CuTe makes for it at address 0.
pub struct SharedLayout {
    pub descriptor: u64,
    /// In bytes.
    pub width: usize,
    pub modes: [Layout; 2],
    swizzle: [usize; 3],
}

impl SharedLayout {
    pub fn named(name: &str) -> SharedLayout {
        let words = figure(name);
        SharedLayout {
            descriptor: words[0].parse().unwrap(),
            width: name.rsplit('.').next().unwrap().parse::<usize>().unwrap() / 8,
            swizzle: [1, 2, 3].map(|index| words[index].parse().unwrap()),
            modes: [4, 5].map(|index| Layout::parse(words[index])),
        }
    }

    /// Where byte `byte` of a row of A or a column of B lies.
    pub fn at(&self, line: usize, byte: usize) -> usize {
        let element = self.modes[0].at(line) + self.modes[1].at(byte / self.width);
        let (offset, [bits, base, shift]) =
            (element * self.width + byte % self.width, self.swizzle);
        offset ^ ((offset >> shift) & (((1 << bits) - 1) << base))
    }
}

/// CuTe's distance between two lanes, in bits.
pub const LANE: usize = 1 << 21;
/// Where the second operand lies in shared memory.
pub const SECOND: usize = 1 << 15;

/// One block's memories.
#[derive(Clone)]
pub struct Block {
    pub shared: Vec<u8>,
    /// Lane after lane.
    pub tensor: Vec<u8>,
}

impl Block {
    pub fn random(shared_bytes: usize, columns: usize) -> Block {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut bytes = |count| (0..count).map(|_| rng.u8(..)).collect();
        Block { shared: bytes(shared_bytes), tensor: bytes(128 * 4 * columns) }
    }

    pub fn zeroed(&self) -> Block {
        Block { shared: vec![0; self.shared.len()], tensor: vec![0; self.tensor.len()] }
    }

    /// The byte of `tensor` that has a bit address.
    pub fn index(&self, address: usize) -> usize {
        address / LANE * (self.tensor.len() / 128) + address % LANE / 8
    }

    pub fn bytes<const N: usize>(&mut self, address: usize) -> &mut [u8; N] {
        let index = self.index(address);
        self.tensor[index..].first_chunk_mut().unwrap()
    }
}

/// Runs `text` in four warps of each block, and returns the memories with the new `tensor`. In
/// `text`, `%r1` is the warp's first lane as an address, `%d0` and `%d1` are `descriptor` at the
/// two operands, and `%p1` holds in one thread. Bits set in `unwritten` are ones that nobody wrote.
pub fn run(
    blocks: &[Block],
    unwritten: Option<&[Block]>,
    descriptor: u64,
    text: &str,
) -> Result<Vec<Block>, Error> {
    run_as(|kernel| kernel, blocks, unwritten, descriptor, text).map(|outcome| outcome.0)
}

/// [`run`], with a kernel that `adjust` has changed, and with its report.
pub fn run_as(
    adjust: impl FnOnce(Ptx) -> Ptx,
    blocks: &[Block],
    unwritten: Option<&[Block]>,
    descriptor: u64,
    text: &str,
) -> Result<(Vec<Block>, Report), Error> {
    let (group, size, columns) =
        (blocks.len(), blocks[0].shared.len(), blocks[0].tensor.len() / 512);
    let words = |blocks: &[Block]| -> Vec<u32> {
        let bytes: Vec<u8> =
            blocks.iter().flat_map(|own| [&own.shared[..], &own.tensor].concat()).collect();
        bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect()
    };
    let masks = unwritten.map(words).unwrap_or_default().into_iter().chain(std::iter::repeat(0));
    let input: Vec<u32> = words(blocks)
        .into_iter()
        .zip(masks)
        .flat_map(|(word, mask)| [word & !mask, mask])
        .collect();
    let (per_block, shared_words) = (input.len() / group / 2, size / 4);
    let meet = "tcgen05.fence::before_thread_sync; fence.proxy.async; barrier.cluster.arrive;
        barrier.cluster.wait; tcgen05.fence::after_thread_sync;";
    let fetch = "mad.lo.u32 %r5, %ctaid.x, PER_BLOCK, %r4; mad.wide.u32 %d2, %r5, 8, INPUT;
        ld.global.v2.u32 {%r5, %r6}, [%d2]; and.b32 %r6, %r6, %r7; or.b32 %r5, %r5, %r6;"
        .replace("PER_BLOCK", &per_block.to_string());
    let (mask, multicast) = if group == 2 { (", 3", ".multicast::cluster") } else { ("", "") };
    let program = format!(
        "setp.lt.u32 %p0, THREAD, 32; setp.eq.u32 %p1, THREAD, 0; add.u32 %r2, SHARED, {size};
        @%p1 mbarrier.init.shared.b64 [%r2], 1; fence.mbarrier_init.release.cluster;
        @%p0 tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32 [%r2+8], {columns}; {meet}
        ld.shared.u32 %r0, [%r2+8]; ld.shared.u32 %r7, [%r2+12];
        and.b32 %r1, THREAD, 96; mad.lo.u32 %r1, %r1, 65536, %r0; mov.u32 %r4, THREAD;
        shared: {fetch} mad.lo.u32 %r3, %r4, 4, SHARED; st.shared.u32 [%r3], %r5;
        add.u32 %r4, %r4, 128; setp.lt.u32 %p2, %r4, {shared_words}; @%p2 bra shared;
        mad.lo.u32 %r4, THREAD, {columns}, {shared_words}; mov.u32 %r3, %r1; add.u32 %r8, %r1, {columns};
        fill: {fetch} tcgen05.st.sync.aligned.32x32b.x1.b32 [%r3], {{%r5}};
        add.u32 %r4, %r4, 1; add.u32 %r3, %r3, 1; setp.lt.u32 %p2, %r3, %r8; @%p2 bra fill;
        tcgen05.wait::st.sync.aligned; {meet}
        shr.u32 %r3, SHARED, 4; and.b32 %r3, %r3, 0x3fff; cvt.u64.u32 %d0, %r3;
        or.b64 %d0, %d0, {descriptor:#x}; add.u64 %d1, %d0, {second};
        or.b32 %r3, THREAD, %ctaid.x; setp.eq.u32 %p1, %r3, 0;
        {text}
        @%p1 tcgen05.commit.cta_group::{group}.mbarrier::arrive::one.shared::cluster{multicast}.b64 [%r2]{mask};
        wait: mbarrier.try_wait.parity.shared.b64 %p2, [%r2], 0; @!%p2 bra wait; {meet}
        mad.lo.u32 %r4, %ctaid.x, 128, THREAD; mul.lo.u32 %r4, %r4, {columns}; mov.u32 %r3, %r1;
        drain: tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r5}}, [%r3]; tcgen05.wait::ld.sync.aligned;
        mad.wide.u32 %d2, %r4, 4, OUTPUT; st.global.u32 [%d2], %r5;
        add.u32 %r4, %r4, 1; add.u32 %r3, %r3, 1; setp.lt.u32 %p2, %r3, %r8; @%p2 bra drain; {meet}
        @%p0 tcgen05.dealloc.cta_group::{group}.sync.aligned.b32 %r0, {columns};",
        second = SECOND / 16
    );
    let kernel = Ptx {
        input,
        shared_words: shared_words as u32 + 4,
        output_words_per_thread: columns as u32,
        ..Ptx::new(&[&program]).threads(128).blocks(group as u32, group as u32)
    };
    let mut report = Report::default();
    let output: Vec<u8> =
        adjust(kernel).run_into(&mut report)?.into_iter().flat_map(u32::to_le_bytes).collect();
    let after =
        |(tensor, before): (&[u8], &Block)| Block { tensor: tensor.to_vec(), ..before.clone() };
    Ok((output.chunks(512 * columns).zip(blocks).map(after).collect(), report))
}
