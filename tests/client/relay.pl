# Usage: relay.pl ADDRESS
#
# Relays one NFS connection from port 3049 to port 2049. It ends when the server has answered the fifth change to a name,
# without passing that answer on, and prints the change's name. So the client must send it again.
use strict;
use warnings;
use IO::Socket::INET;

my %procedures = (9 => 'MKDIR', 13 => 'RMDIR', 14 => 'RENAME');
my $listener = IO::Socket::INET->new(LocalAddr => "$ARGV[0]:3049", Listen => 1, ReuseAddr => 1) or die $!;
my $client = $listener->accept;
my $server = IO::Socket::INET->new("$ARGV[0]:2049") or die $!;

sub record {
    my ($socket) = @_;
    read($socket, my $marker, 4) or exit;
    read($socket, my $body, unpack('N', $marker) & 0x7fff_ffff);
    return $marker . $body;
}

# On version 4, an operation's number followed by its first argument: a directory's type, or the test's names.
sub change {
    my ($call) = @_;
    my ($version, $procedure) = unpack 'x20 N N', $call;
    return $procedures{$procedure} if $version == 3;
    return 'MKDIR' if $call =~ /\0\0\0\x06\0\0\0\x02\0\0\0\x03one/;
    return 'RMDIR' if $call =~ /\0\0\0\x1c\0\0\0\x03two/;
    return $call =~ /\0\0\0\x1d\0\0\0\x03one/ && 'RENAME';
}

my $count = 0;
while (1) {
    my $call = record($client);
    print $server $call;
    my $reply = record($server);
    my $change = change($call);
    # A change that was refused for its lost session comes again, and counts then.
    if ($change && unpack('x28 N', $reply) == 0 && ++$count == 5) {
        print "$change\n";
        exit;
    }
    print $client $reply;
}
