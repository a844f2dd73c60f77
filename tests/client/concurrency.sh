#!/bin/bash
# Two clients, a and b, in the same directories.
# shellcheck disable=SC2016 # Perl expands these
source "$(dirname "$0")/harness.bash"

# The emulated clients are slow, so versions 4.0 and 4.1 get a fraction of each count, unless FULL is set.
divisor=1

# together DIRECTORY CODE_FOR_A CODE_FOR_B: runs two Perl programs at once in /mnt/files/DIRECTORY, joined by the socket
# $peer. Their output goes to $work/a and $work/b.
together() {
    local common='use Fcntl; use IO::Select; use IO::Socket::INET; chdir "/mnt/files/$ARGV[0]" or die $!;
        sub put { sysopen FILE, $_[0], O_WRONLY | O_CREAT and defined syswrite FILE, $_[1] and close FILE or die $! }
        sub told { IO::Select->new($peer)->can_read(0) }'
    common+="; \$divisor = $divisor"
    local listen='$peer = IO::Socket::INET->new(LocalPort => 9, Listen => 1, ReuseAddr => 1, Timeout => 60)->accept'
    local connect='for (1 .. 600) { last if $peer = IO::Socket::INET->new("$ARGV[1]:9"); select undef, undef, undef, 0.1 }'
    on a mkdir -p "/mnt/files/$1"
    on a perl -e "$common; $listen; $2" "$1" >"$work/a" &
    on b perl -e "$common; $connect; $3" "$1" "${addresses[a]}" "$version" >"$work/b" || { tail "$work/b" && return 1; }
    wait $! || { tail "$work/a" && return 1; }
}

unlinking_while_listing_sees_each_name_once() {
    local names=$((20000 / divisor))
    # Pipes, which the emulated client makes several times faster than files.
    on a bash -c "mkdir /mnt/files/listing && cd /mnt/files/listing && seq -f old-%g $names | xargs mkfifo"
    on a cold
    together listing \
        'opendir $directory, "."; while ($_ = readdir $directory) { next if !/^old-/; print "$_\n"; unlink or die $! }' \
        'until (told) { put("new-" . ++$count, ""); select undef, undef, undef, 0.05 } print $count'
    diff <(sort "$work/a") <(seq -f old-%g $names | sort)
    between $((20 / divisor)) "$(<"$work/b")" 1000000
    on a cold
    diff <(on a ls -U /mnt/files/listing | sort) <(seq -f new-%g "$(<"$work/b")" | sort)
}

each_exclusive_create_has_one_winner() {
    local race='for (1 .. 500 / $divisor) {
        print $peer "\n"; <$peer>;
        if (sysopen my $file, $_, O_WRONLY | O_CREAT | O_EXCL) { print "$_\n" } else { $!{EEXIST} or die $! }
    }'
    together race "$race" "$race"
    diff <(sort -n "$work/a" "$work/b") <(seq $((500 / divisor)))
}

# NFSv3 has no opens, so there a file that is replaced between open and read may be stale. It is never absent or mixed.
a_file_replaced_by_rename_is_never_missing_or_mixed() {
    together replace \
        'for (1 .. 500 / $divisor) { put("new", sprintf("%04d", $_) x 5000); rename "new", "file" or die $!; $_ == 1 and print $peer "\n" }' \
        '<$peer>; until (told) {
            my ($file, $data);
            unless (open $file, "<", "file") { $!{ESTALE} or die $!; next }
            unless (defined sysread $file, $data, 30000) { $!{ESTALE} && $ARGV[2] == 3 or die $!; next }
            $version = substr $data, 0, 4;
            $version > 0 && $data eq $version x 5000 or die "a mixture, or cut short at ", length $data;
            $seen{$version} = 1;
        }
        print scalar keys %seen'
    between $((divisor > 1 ? 2 : 10)) "$(<"$work/b")" 500
}

b_reads_each_overwrite_by_a() {
    together counter \
        'for (1000 .. 999 + 1000 / $divisor) { put("counter", $_); print $peer "$_\n"; <$peer> // die "b gave up" }' \
        'while ($written = <$peer>) {
            open my $file, "<", "counter" or die $!; $read = <$file>;
            $read == $written or die "read $read after $written";
            $count++; print $peer "\n";
        }
        print $count'
    same "$(<"$work/b")" $((1000 / divisor))
}

# The clock also stands still, so it cannot tell two writes apart.
b_reads_each_overwrite_with_the_clock_set_back() {
    launcher=(env LD_PRELOAD="$(dpkg -L libfaketime | grep MT.so)" FAKETIME='2001-06-01 12:00:00' DONT_FAKE_MONOTONIC=1)
    restart_node TERM
    new_share "past-$version"
    on a mount_share "past-$version"
    [[ $(on a stat -c %y "/mnt/past-$version") == 2001-* ]]
    b_reads_each_overwrite_by_a
}

prepare serve_to a b
for next in 4.2 4.1 4.0 ''; do
    [[ -n ${FULL-} || $version != 4.[01] ]] || divisor=10
    check unlinking_while_listing_sees_each_name_once
    check each_exclusive_create_has_one_winner
    check a_file_replaced_by_rename_is_never_missing_or_mixed
    check b_reads_each_overwrite_by_a
    check b_reads_each_overwrite_with_the_clock_set_back
    prepare restart_node TERM
    [[ -z $next ]] || switch_to "$next" a b
done
suffix='' check stored_data_is_sound
