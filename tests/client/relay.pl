# Usage: relay.pl ADDRESS
#
# Relays one NFS connection from port 3049 to port 2049. It ends when the server has answered the fifth MKDIR, RMDIR or
# RENAME, without passing that answer on, and prints the procedure's name. So the client must send it again.
use strict;
use warnings;
use IO::Socket::INET;

my %changes = (9 => 'MKDIR', 13 => 'RMDIR', 14 => 'RENAME');
my $listener = IO::Socket::INET->new(LocalAddr => "$ARGV[0]:3049", Listen => 1, ReuseAddr => 1) or die $!;
my $client = $listener->accept;
my $server = IO::Socket::INET->new("$ARGV[0]:2049") or die $!;

sub record {
    my ($socket) = @_;
    read($socket, my $marker, 4) or exit;
    read($socket, my $body, unpack('N', $marker) & 0x7fff_ffff);
    return $marker . $body;
}

my $count = 0;
while (1) {
    my $call = record($client);
    print $server $call;
    my $reply = record($server);
    my $change = $changes{ unpack 'x24 N', $call };
    if ($change && ++$count == 5) {
        print "$change\n";
        exit;
    }
    print $client $reply;
}
