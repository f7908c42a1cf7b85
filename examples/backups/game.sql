-- A made-up backup in MySQL's dialect.

CREATE TABLE `accounts` (
  `login` varchar(32) NOT NULL,
  `password` varchar(64) NOT NULL,
  `gold` bigint NOT NULL DEFAULT 0,
  PRIMARY KEY (`login`)
);
INSERT INTO `accounts` VALUES
('anna','tern-compass',48200),
('ivan','reed-anchor',1350),
('mei','marsh-kettle',910000);

CREATE TABLE `bans` (
  `id` int NOT NULL AUTO_INCREMENT,
  `login` varchar(32) NOT NULL,
  `days` int NOT NULL DEFAULT 7,
  PRIMARY KEY (`id`)
);
INSERT INTO `bans` (`login`) VALUES ('ivan');
