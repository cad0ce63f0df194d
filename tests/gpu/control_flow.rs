use crate::kernel::Ptx;

#[test]
fn each_lane_loops_as_often_as_it_likes() {
    let collatz = "add.u32 %r1, THREAD, 1; mov.u32 %r0, 0;
        again: setp.eq.u32 %p0, %r1, 1; @%p0 bra done;
        add.u32 %r0, %r0, 1; and.b32 %r2, %r1, 1; setp.eq.u32 %p1, %r2, 0; @%p1 bra even;
        mad.lo.u32 %r1, %r1, 3, 1; bra again;
        even: shr.u32 %r1, %r1, 1; bra again;
        done: STORE_R0";
    let steps = |start: u32| {
        let next = |&n: &u32| (n != 1).then(|| if n % 2 == 0 { n / 2 } else { 3 * n + 1 });
        std::iter::successors(Some(start), next).count() as u32 - 1
    };
    assert_eq!(
        Ptx::new(&[collatz]).threads(70).run().unwrap(),
        Vec::from_iter((1..=70).map(steps))
    );
}

#[test]
fn lanes_meet_again_for_a_shuffle() {
    let text = "setp.lt.u32 %p0, THREAD, 16; @%p0 bra low; mul.lo.u32 %r1, THREAD, 2; bra join;
        low: add.u32 %r1, THREAD, 100;
        join: shfl.sync.bfly.b32 %r0, %r1, 16, 31, -1; STORE_R0";
    let expected = (0..32).map(|lane| if lane < 16 { 2 * (lane + 16) } else { lane - 16 + 100 });
    assert_eq!(Ptx::new(&[text]).run().unwrap(), Vec::from_iter(expected));
}

#[test]
fn a_lane_that_spins_does_not_hold_up_the_lane_that_it_waits_for() {
    let clear = "st.shared.u32 [SHARED], 0; bar.sync 0;";
    let text = "setp.eq.u32 %p0, THREAD, 31; @%p0 bra signal;
        spin: ld.volatile.shared.u32 %r0, [SHARED]; setp.eq.u32 %p1, %r0, 0; @%p1 bra spin; bra done;
        signal: mov.u32 %r0, 7; st.volatile.shared.u32 [SHARED], %r0;
        done: STORE_R0";
    assert_eq!(Ptx::new(&[clear, text]).run().unwrap(), [7; 32]);
}

#[test]
fn a_guarded_write_keeps_the_old_value_elsewhere() {
    let text = "mov.u32 %r0, 5; setp.ge.u32 %p0, THREAD, 30; @!%p0 mov.u32 %r0, THREAD; STORE_R0";
    assert_eq!(Ptx::new(&[text]).run().unwrap()[28..], [28, 29, 5, 5]);
}

#[test]
fn votes_count_only_the_lanes_that_exist() {
    let text = "setp.ge.u32 %p0, THREAD, 1; vote.sync.ballot.b32 %r0, %p0, -1; STORE_R0";
    assert_eq!(Ptx::new(&[text]).threads(4).run().unwrap(), [0b1110; 4]);
}

#[test]
fn a_long_quiet_loop_is_no_deadlock() {
    let text = "mov.u32 %r0, 0; again: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 100000; @%p0 bra again; STORE_R0";
    assert_eq!(Ptx::new(&[text]).run().unwrap(), [100_000; 32]);
}

#[test]
fn an_endless_loop_can_be_interrupted() {
    let kernel = Ptx::new(&["again: add.u64 %d0, %d0, 1; st.shared.u64 [SHARED], %d0; bra again;"]);
    let interrupt = kernel.options.interrupt.clone();
    std::thread::spawn(move || interrupt.request());
    assert_eq!(kernel.run(), Err(tilesim::Error::Interrupted));
}
