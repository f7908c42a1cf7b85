quests:
  - id: embers
    title: Embers for the Kettle
    title_ru: Угольки для котла
    giver: 3002
    min_level: 5
    collect:
      - {item: 202, count: 5}
    reward:
      experience: 900
      items:
        - {item: 204, count: 3}
  - id: golem
    title: Quiet in the Quarry
    title_ru: Тишина в каменоломне
    giver: 3001
    min_level: 18
    defeat:
      - {npc: 2102, count: 1}
    reward:
      experience: 15000
      items:
        - {item: 100, count: 2500}
